import threading

from cmfjax.server.dispatcher import Dispatcher


def test_the_dispatcher_ends_whichever_of_its_threads_wakes_first():
    for _ in range(200):
        dispatcher = Dispatcher(served=None)
        worker = threading.Thread(target=dispatcher.run, daemon=True)
        worker.start()
        dispatcher.close()
        worker.join(30)
        assert not worker.is_alive()
