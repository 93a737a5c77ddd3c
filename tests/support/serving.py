"""A real server on loopback, and OpenAI's own client for it."""

import threading
import time
import urllib.request
from contextlib import contextmanager

import openai

from cmfjax.server.running import ServeConfig, prepared


@contextmanager
def serving(path, **settings):
    settings = {"api_key": "key", "max_context": 80} | settings
    config = ServeConfig(path, port=0, watch_seconds=0.05, **settings)
    with prepared(config) as (run, server, port):
        thread = threading.Thread(target=run)
        thread.start()
        try:
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(
                base_url=url, api_key="key", max_retries=0, http_client=direct
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def ask(client, text, model="parcels", **settings):
    messages = [{"role": "user", "content": text}]
    settings = {"temperature": 0, "max_tokens": 12} | settings
    return client.chat.completions.create(model=model, messages=messages, **settings)


def said(response):
    return response.choices[0].message.content


def get(client, path):
    request = urllib.request.Request(
        str(client.base_url).removesuffix("v1/") + path, headers=client.auth_headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def tell(client, reply_id, **feedback):
    return client.post("/feedback", body={"id": reply_id} | feedback, cast_to=object)
