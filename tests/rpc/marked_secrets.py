"""A config whose secrets are marked, so that a test can look for them."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MARK = "MARKED"
# The chart refuses the same settings.
LITERAL = [
    ("domains.a.train", f"https://me:{MARK}@host/a.jsonl"),
    ("domains.a.train", f"https://ghp_0123456789{MARK}@host/a.jsonl"),
    ("domains.a.eval", ["s3://bucket/a.jsonl", f"https://host/a.jsonl?se=1&sig={MARK}"]),
    ("domains.a.test", f"https://host/a.jsonl?X-Amz-Signature={MARK}"),
    ("domains.a.test", f"https://me:${{PASSWORD}}@host/a.jsonl?t=0123456789abcdef{MARK}"),
    ("domains.a.tools", [{"mcp": f"https://host/mcp?key={MARK}"}]),
    ("domains.a.tools", [{"mcp": ["serve", "--token", MARK]}]),
    ("domains.a.tools", [{"mcp": ["env", f"GITHUB_TOKEN={MARK}", "serve"]}]),
    ("domains.a.tools", [{"mcp": ["serve", "--header", f"Authorization: Bearer {MARK}"]}]),
    ("domains.a.tools", [{"mcp": ["serve", f"postgres://me:{MARK}@host/a"]}]),
    ("mirror", f"sftp://me:{MARK}@host/runs"),
    ("rollout.engine", {"type": "sglang", "flags": ["--api-key", MARK]}),
    ("teachers.a.engine", {"type": "sglang", "command": ["sh", "-c", f"HF_TOKEN={MARK} serve"]}),
    ("objective", {"type": "custom", "loss": "own:loss", "options": {"judge": {"api_key": MARK}}}),
]
HARMLESS = [
    ("domains.a.train", "https://me:${PASSWORD}@host/a.jsonl?${SIGNED}"),
    ("domains.a.train", "https://host/a@b.jsonl?download=true&token=${TOKEN}"),
    ("domains.a.tools", [{"mcp": "https://host/mcp?key=${KEY}"}, {"mcp": ["serve", "--port", "8000"]}]),
    ("mirror", "abfs://container@account/runs"),
    ("objective", {"type": "custom", "loss": "own:loss", "options": {"sort_key": "length", "eos_token": "</s>"}}),
]


@contextmanager
def guarded(content, password, query):
    """Yields the host and port of a server that wants both a password and a signed query."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            is_admitted = given == f"me:{password}" and self.path.endswith(f".jsonl?{query}")
            self.send_response(200 if is_admitted else 403)
            self.end_headers()
            self.wfile.write(content * is_admitted)

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
