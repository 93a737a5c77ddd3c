"""What the examples of learning from rewards share: sampling replies, and scoring them."""

import difflib

import numpy as np

from cmfjax.model import Sampling, generate

# With no cut, so that the replies come from the policy whose gradient is taken.
EXACTLY = Sampling(temperature=1, top_k=0, top_p=1, repetition_penalty=1)


def reward(frame, reply, expected):
    """1 for the right answer, and up to a half for one that is like it. Put your own here."""
    text, stopped = frame.decode(reply), reply[-1] in frame.stop_ids
    likeness = difflib.SequenceMatcher(None, text, expected).ratio()
    return 1.0 if stopped and text == expected else 0.4 * likeness + 0.1 * stopped * (likeness > 0)


class Task:
    """Examples as token ids, in one shape, so that a step compiles once."""

    def __init__(self, frame, rows):
        self.frame, self.rows = frame, rows
        self.prompts = [frame.encode_prompt(row.request) for row in rows]
        self.answers = [frame.encode_reply(row.response) for row in rows]
        self.room = max(map(len, self.answers)) + 4
        self.width = max(map(len, self.prompts)) + self.room

    def sample(self, model, chosen, key):
        """A reply from the engine for each of the `chosen` rows, and its reward."""
        prompts = [self.prompts[row] for row in chosen]
        replies = generate(model, prompts, self.room, sampling=EXACTLY, key=key)
        expected = (self.rows[row].response for row in chosen)
        return replies, np.float32([*map(reward, [self.frame] * len(chosen), replies, expected)])

    def batch(self, chosen, replies):
        """`tokens`, and as `labels` the token after each one, or -100 outside the reply."""
        tokens = np.zeros((len(chosen), self.width), np.int32)
        labels = np.full_like(tokens, -100)
        for index, (row, reply) in enumerate(zip(chosen, replies, strict=True)):
            both = self.prompts[row] + reply
            tokens[index, : len(both)] = both
            labels[index, len(self.prompts[row]) - 1 : len(both) - 1] = reply
        return tokens, labels


def held_out_reward(model, task, key, samples=4):
    chosen = np.repeat(np.arange(len(task.rows)), samples)
    return float(task.sample(model, chosen, key)[1].mean())
