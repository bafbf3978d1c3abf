"""An OpenEnv server, on the socket whose descriptor it is given. In its game, a word must be repeated twice."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import uvicorn
from guard import guarded
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

FUSE = Path(os.environ["SERVER_FOLDER"]) / "kill-openenv"
steps = 0


class Word(Action):
    word: str


class Count(Action):
    word: int


class Pair(Action):
    word: str
    times: int


class Sight(Observation):
    text: str
    turn: int


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    secret, turn = None, 0

    def reset(self, secret):
        self.secret = secret
        return Sight(text=secret, turn=0)

    def step(self, action):
        raise NotImplementedError

    async def step_async(self, action):
        global steps
        steps += 1
        if FUSE.exists() and steps >= int(FUSE.read_text()) and self.turn:
            FUSE.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.secret is None:  # A client has connected again in the middle of an episode.
            return Sight(text="", turn=0, reward=1000, done=True)
        if action.word == "hang":
            await asyncio.Event().wait()
        if action.word == "raise":
            raise ValueError("The board is gone.")
        if action.word == "misbuild":  # It is reported as an action that the server's own model refuses would be.
            return Sight(text=None, turn=0)
        self.turn += 1
        text = action.word * 1000 if action.word == "long" else self.secret
        return Sight(text=text, turn=self.turn, reward=(str(action.word) == self.secret) / 2, done=self.turn == 2)


action = {"word": Word, "count": Count, "pair": Pair}[os.environ.get("SERVER_ACTION", "word")]
app = create_fastapi_app(Game, action, Sight, max_concurrent_envs=int(os.environ.get("SERVER_SESSIONS", 64)))
uvicorn.run(guarded(app), fd=int(sys.argv[1]), log_level="critical")
