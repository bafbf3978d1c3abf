from mopd.config import RunConfig
from mopd.rpc.process import argument_parser, run_service, run_until_signalled
from mopd.rpc.serving import Host, Ports


async def main(config: RunConfig, ports: Ports, names: list[str]) -> None:
    from mopd_teacher.server import serve  # torch takes seconds to import, so logs and signals are set up first.

    async with Host(ports).running() as host:
        await serve(config, names, host)


if __name__ == "__main__":
    parser = argument_parser("teacher")
    parser.add_argument(
        "--name", required=True, action="append", help="which teacher; repeat it for those that share a process"
    )
    arguments = parser.parse_args()
    run_service(
        f"teacher-{arguments.name[0]}",
        arguments,
        lambda config, ports: run_until_signalled(main(config, ports, arguments.name)),
    )
