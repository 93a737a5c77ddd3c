import threading

from cmfjax.server.engine import Engine


def test_the_engine_ends_whichever_of_its_threads_wakes_first():
    for _ in range(200):
        engine = Engine(lanes=None)
        worker = threading.Thread(target=engine.run, daemon=True)
        worker.start()
        engine.close()
        worker.join(30)
        assert not worker.is_alive()
