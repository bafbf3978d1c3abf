"""`mopd submit`: shows the plan and, when asked, checks the cluster, uploads the inputs and installs the chart."""

from collections.abc import Sequence
from pathlib import Path

from rich import filesize

from mopd.base import terminal
from mopd.base.errors import InputError, RunError, blaming
from mopd.config.config_file import Tree, load_config, read_yaml
from mopd.launch.cluster import capacity, helm
from mopd.launch.cluster.api import Cluster, Refused, is_record
from mopd.launch.cluster.bundles import INPUTS, Bundle
from mopd.launch.cluster.plan import Plan, check_name, make_plan
from mopd.launch.cluster.site import RUNS, Pool, Site
from mopd.launch.cluster.status import is_live
from mopd.launch.cluster.uploading import upload
from mopd.launch.cluster.volume import RunVolume, visit

SHOWN_FILES = 12


def submit(
    config_path: Path, overrides: Sequence[str], site: Site, site_path: Path | None, name: str | None, act: bool
) -> None:
    config = load_config(config_path, overrides)
    if config.keeps:
        from mopd.runs.kept_domains import check_kept  # It brings Arrow.

        for warning in check_kept(config):
            terminal.warn(warning)
    with blaming("--name" if name else f"{config_path}: output, whose last part is the default for --name"):
        name = check_name(name or config.output.name)
    with blaming(f"{config_path} on {site_path}" if site_path else str(config_path)):
        plan = make_plan(config, site, name)
        # Only the chart can check values that are written in its terms.
        objects = helm.render(site, name, plan.values) if act or site.values else []
    _print(plan, site)
    if not act:
        terminal.out.print("Nothing was changed. Add --submit to start the run.")
        return
    cluster = Cluster(site)
    _refuse_if_live(cluster, name)
    _check_claims(cluster, site_path)
    if site.check_capacity:
        _check_capacity(cluster, plan, objects, cluster.pods(name))
    if cluster.records(name):
        terminal.out.print(f"{name} has been submitted before, and goes on from its last checkpoint if it has one.")
    if plan.shipment.bundles:
        _upload(cluster, plan, objects)
        _refuse_if_live(cluster, name)  # An upload may take hours.
    helm.uninstall(site, name)  # A Job that has ended cannot start again. The volume stays.
    helm.install(site, name, plan.values)
    place = f"--context {site.context} --namespace {site.namespace}"
    place = f"--site {site_path} {place}" if site.kubeconfig else place
    terminal.out.print(f"Submitted. Follow it with `mopd status {name} {place}`.", style="green")


def demands(objects: Sequence[Tree], one_node: bool) -> list[capacity.Demand]:
    """The pods of the rendered chart. With `one_node`, those that mount the run's volume count as one."""
    found, together = [], []
    scalers = (item["spec"] for item in objects if item["kind"] == "HorizontalPodAutoscaler")
    least = {scaler["scaleTargetRef"]["name"]: scaler["minReplicas"] for scaler in scalers}
    for workload in objects:
        if workload["kind"] in ("Deployment", "StatefulSet", "Job"):
            spec = workload["spec"]["template"]["spec"]
            count = workload["spec"].get("parallelism" if workload["kind"] == "Job" else "replicas", 1)
            count = least.get(workload["metadata"]["name"], count)
            mounts = [mount["mountPath"] for part in spec["containers"] for mount in part.get("volumeMounts") or ()]
            if one_node and RUNS in mounts:
                together += [spec] * count
            else:
                found += [capacity.Demand(f"a pod of {workload['metadata']['name']}", [spec])] * count
    return found + [capacity.Demand("the pods that share the ReadWriteOnce volume", together)] * bool(together)


def _refuse_if_live(cluster: Cluster, name: str) -> None:
    site = cluster.site
    if is_live(cluster.jobs(name), cluster.pods(name)):
        raise InputError(
            f"the run {name} is live ({site.place}); choose another --name, or stop it with "
            f"`helm uninstall {name} --kube-context {site.context} --namespace {site.namespace}` and let its pods end"
        )


def _upload(cluster: Cluster, plan: Plan, objects: Sequence[Tree]) -> None:
    plan.shipment.address()
    (volume,) = RunVolume.among(objects)
    if not cluster.has_claim(volume.claim):
        _create_claim(cluster, plan.name, next(filter(is_record, objects)))
    with visit(cluster, volume, "upload") as ask:
        sent = upload(ask, plan.shipment.bundles.values(), INPUTS)
    terminal.out.print(f"Uploaded {filesize.decimal(sent)}." if sent else "The volume has all the inputs already.")


def _create_claim(cluster: Cluster, run: str, claim: Tree) -> None:
    """Makes the chart's claim as Helm would, so that Helm takes it over and may change its fields."""
    name, namespace = claim["metadata"]["name"], cluster.site.namespace
    claim["metadata"]["annotations"] |= {"meta.helm.sh/release-name": run, "meta.helm.sh/release-namespace": namespace}
    apply, options = (
        cluster.core.patch_namespaced_persistent_volume_claim,
        {"_content_type": "application/apply-patch+yaml"},
    )
    cluster.call(f"create the claim {name}", apply, name, namespace, claim, field_manager="helm", **options)


def _check_claims(cluster: Cluster, site_path: Path | None) -> None:
    """A pod would wait for a missing claim for ever."""
    site = cluster.site
    claims = {f"volumes.{index}.claim": volume.claim for index, volume in enumerate(site.volumes)}
    for key, claim in {"storage.claim": site.storage.claim, **claims}.items():
        if claim and not cluster.has_claim(claim):
            raise InputError(f"{site_path}: {key}: there is no claim {claim} ({site.place}); create it first")


def _check_capacity(cluster: Cluster, plan: Plan, objects: Sequence[Tree], replaced: Sequence[Tree]) -> None:
    core, site = cluster.core, cluster.site
    cure = "Where a queue or an autoscaler finds the nodes, set `check_capacity: false` in a site file."
    try:
        nodes = cluster.call("list nodes", core.list_node)["items"]
        running = "status.phase!=Succeeded,status.phase!=Failed"
        pods = cluster.call("list all pods", core.list_pod_for_all_namespaces, field_selector=running)["items"]
        quotas = cluster.call("list quotas", core.list_namespaced_resource_quota, site.namespace)["items"]
    except Refused as error:
        raise RunError(f"{error}. To go on without that, set `check_capacity: false` in a site file.") from error
    leaving = {pod["metadata"]["uid"]: pod for pod in replaced if not capacity.has_ended(pod)}
    released = sum(int(capacity.requests(pod["spec"])[capacity.GPU]) for pod in leaving.values())
    staying = [pod for pod in pods if pod["metadata"]["uid"] not in leaving]
    wanted = demands(objects, site.storage.access_mode == "ReadWriteOnce")
    if cause := capacity.shortfall(wanted, nodes, staying) or capacity.over_quota(plan.gpus, quotas, released):
        raise RunError(f"{plan.name} does not fit, and nothing was changed: {cause}. {cure}")


def _print(plan: Plan, site: Site) -> None:
    """Of the config and of `values`, which may hold secrets, it shows only counts and names."""

    def nodes(pool: Pool) -> str:
        return ", ".join(f"{key}={value}" for key, value in pool.node_selector.items()) or "any"

    rows = []
    for worker in plan.workers:
        name = " + ".join(f"{role.kind} {', '.join(role.teachers)}".strip() for role in worker.roles)
        counts = worker.pods, worker.gpus, worker.pods * worker.gpus
        rows.append([name, *map(str, counts), nodes(site.pools.of(worker.role.kind))])
    rows.append(["services", "", "0", "0", nodes(site.pools.services)])
    terminal.print_table(f"Run {plan.name} ({site.place})", ["role", "pods", "GPUs each", "GPUs", "nodes"], rows)
    defaults = read_yaml(helm.chart() / "values.yaml", "chart's values")
    images, storage = (defaults[key] | plan.values[key] for key in ("images", "storage"))
    volume = f"{storage['size']} of {storage['storageClass'] or 'the default storage class'}"
    volume = f"the claim {site.storage.claim}" if site.storage.claim else volume
    lines = [
        ("Images", images["registry"] + (f", tag {images['tag']}" if images["tag"] else "")),
        ("Output", f"{RUNS}/{plan.name}, on {volume} ({site.storage.access_mode})"),
        ("Volumes", ", ".join(f"{volume.claim} at {volume.path}" for volume in site.volumes)),
        *(("Upload", f"{title}: {_describe(bundle)}") for title, bundle in plan.shipment.bundles.items()),
        ("Code that the image must hold", ", ".join(sorted(set(plan.shipment.modules)))),
        ("Total", f"{plan.gpus} GPU{'s' * (plan.gpus != 1)}"),
    ]
    for label, text in lines:
        if text:
            terminal.out.print(f"{label}: {text}")
    if "pools" not in site.model_fields_set:
        terminal.out.print("The run takes only CPUs, since no site file gives `pools` with GPUs.")
    if withheld := sorted({str(path) for bundle in plan.shipment.bundles.values() for path in bundle.withheld}):
        terminal.warn(
            f"these may hold secrets, and are not uploaded: {', '.join(withheld)}. If one is needed and has none, "
            "give it a plain name, and write that out in your code. Give the pods a secret through "
            "`values.workers.envFrom` in a site file."
        )


def _describe(bundle: Bundle) -> str:
    names = [str(path.relative_to(bundle.root)) for path in bundle.paths]
    more = f" and {len(names) - SHOWN_FILES:,} more" * (len(names) > SHOWN_FILES)
    return f"{filesize.decimal(bundle.size)} in {', '.join(names[:SHOWN_FILES])}{more}"
