"""A loopback server that answers in the form of vLLM 0.36's OpenAI API, and has whatever fault a test gives it.

Its model is a table of log-probabilities by the token before. tests/vllm_lane and tests/sglang_lane test against
real servers.
"""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
from aiohttp import web

from support import EOS, WORDS, free_port

SEVEN = WORDS.index("7")
LOGITS = np.random.default_rng(0).normal(0, 1, (len(WORDS), len(WORDS)))
# Its greedy answer to any prompt is "7", which solves the tests' puzzles.
LOGITS[:, SEVEN], LOGITS[SEVEN, SEVEN], LOGITS[SEVEN, EOS] = 5, 0, 5


def table(temperature=1.0):
    return LOGITS / temperature - np.logaddexp.reduce(LOGITS / temperature, axis=1, keepdims=True)


def true_scores(prompt, response):
    return table()[[prompt[-1], *response[:-1]], response]


class StandIn:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.models = [{"id": "served", "max_model_len": 200}]  # With None, it lacks that route.
        self.words, self.key, self.scales = WORDS, None, False
        self.name, self.keys = "served", set()  # the model that its replies name, and the keys that it was sent
        self.max_logprobs = None  # With None, it knows no `prompt_logprobs`, like SGLang.
        self.expansion = None  # an image's placeholder, and how many it makes of one. With None, it takes no images.
        self.messages = []  # what it says in its next chats, before it goes back to "7"
        # A fault takes the reply's choice and the reply. It changes them, or returns the response to send instead.
        self.faults, self.lasting_fault = [], None
        self.requests, self.times = [], []
        self.running = self.most_running = 0
        self.gather = 0  # It answers nothing until this many requests have been there at once.

    async def list_models(self, request):
        return self.refusal(request) or web.json_response({"data": self.models}, status=200 if self.models else 404)

    async def complete(self, request):
        self.requests.append(body := await request.json())
        self.times.append(time.monotonic())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        while self.most_running < self.gather:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.02 * bool(self.gather))  # A client that had no limit would send more meanwhile.
        self.running -= 1
        if self.max_logprobs is not None and (asked := body.get("prompt_logprobs", 0)) > self.max_logprobs:
            said = f"Requested prompt logprobs of {asked}, which is greater than max allowed: {self.max_logprobs}"
            return web.json_response({"error": {"message": said}}, status=400)
        if len(body.get("stop", ())) > 4:
            return web.json_response({"error": {"message": "List should have at most 4 items"}}, status=400)
        reply = {"model": self.name, **(self.chat() if "messages" in body else self.reply(body))}
        fault = self.faults.pop(0) if self.faults else self.lasting_fault
        instead = self.refusal(request) or (fault and fault(reply["choices"][0], reply))
        if instead == "hang up":
            request.transport.close()
        return instead if isinstance(instead, web.Response) else web.Response(text=json.dumps(reply))

    async def read_images(self, request):
        if not self.expansion:
            return web.json_response({"detail": "Not Found"}, status=404)
        self.requests.append(body := await request.json())
        (image, count), options = self.expansion, body["sampling_params"]
        prompt = [token for token in body["token_ids"] for _ in range(count if token == image else 1)]
        reply = self.reply({"prompt": prompt, "return_token_ids": True, **options})
        [choice] = reply["choices"]
        reply["prompt_logprobs"] = self.ranked(prompt, options["prompt_logprobs"], table())
        return web.json_response(reply | {"model": self.name, "prompt_token_ids": choice.pop("prompt_token_ids")})

    def ranked(self, prompt, count, scores):
        """Each position has the prompt's own token first, whether or not that is among the likeliest."""
        return [None] + [
            {str(i): {"logprob": scores[before, i]} for i in [token, *np.argsort(-scores[before])[:count]]}
            for before, token in pairwise(prompt)
        ]

    def refusal(self, request):
        self.keys.add(given := request.headers.get("Authorization"))
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": f"wrong key: {given}"}, status=401)

    def chat(self):
        message = {"role": "assistant", **(self.messages.pop(0) if self.messages else {"content": "7"})}
        return {"choices": [{"finish_reason": message.pop("finish_reason", "stop"), "message": message}]}

    def reply(self, body):
        prompt, written = body["prompt"], []
        while len(written) < body["max_tokens"] and EOS not in written:
            written.append(int(LOGITS[[*prompt, *written][-1]].argmax()))
        ids, scores = prompt + written, table(body["temperature"] if self.scales else 1.0)
        logprobs = {
            "tokens": [f"token_id:{i}" if body.get("return_tokens_as_token_ids") else self.words[i] for i in ids],
            "token_logprobs": [None, *scores[ids[:-1], ids[1:]]],
            "top_logprobs": [None, *({self.words[scores[i].argmax()]: scores[i].max()} for i in ids[:-1])],
        }
        if gives_ids := body.get("return_token_ids"):
            logprobs = {key: values[len(prompt) :] for key, values in logprobs.items()}
        choice = {
            "text": " ".join(self.words[i] for i in written if i != EOS),
            "finish_reason": "stop" if EOS in written else "length",
            "logprobs": logprobs if body.get("echo") else None,
            "token_ids": written if gives_ids else None,
            "prompt_token_ids": list(prompt) if gives_ids else None,
        }
        if self.max_logprobs is not None and (count := body.get("prompt_logprobs")):
            choice["prompt_logprobs"] = self.ranked(prompt, count, scores)
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(written)}}


@contextmanager
def serving():
    """The server has a thread of its own, since the commands under test run their own event loops."""
    server, app, loop = StandIn(), web.Application(), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/models", server.list_models), web.post("/v1/completions", server.complete)])
    app.add_routes([web.post("/v1/chat/completions", server.complete)])
    app.add_routes([web.post("/inference/v1/generate", server.read_images)])
    loop.run_until_complete((runner := web.AppRunner(app, shutdown_timeout=0.1)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", server.port).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
