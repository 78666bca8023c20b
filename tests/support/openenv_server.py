"""A guessing game on OpenEnv's own server, which takes one session at a time: PORT, and `text` or `json` actions."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Said(Action):
    message: str


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Game(Environment):
    def reset(self, seed=None, secret=7, **_):
        self.secret = secret
        return Hint(text=f"Game {seed}.", metadata={"secret": secret})

    def step(self, action, **_):
        number = action.number if isinstance(action, Guess) else int(action.message)
        is_right = number == self.secret
        return Hint(text="Right." if is_right else "No.", reward=1 if is_right else -0.25, done=is_right)

    @property
    def state(self):
        return State()


application = create_fastapi_app(Game, Said if sys.argv[2] == "text" else Guess, Hint)
uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
