"""Where a search that the watchdog asks for is run."""

import threading
import time

from caulk._monitor.handover import Handover


def test_a_job_that_steps_runs_the_search_itself():
    handover, threads = Handover(), []
    asker = threading.Thread(target=handover.run, args=(lambda: threads.append(threading.get_ident()), 60))
    asker.start()
    while not handover.waiting:
        time.sleep(0.001)
    handover.serve()
    asker.join()
    assert threads == [threading.get_ident()]


def test_a_job_that_does_not_step_is_searched_all_the_same():
    handover, threads = Handover(), []
    handover.run(lambda: threads.append(threading.get_ident()), patience=0)
    handover.serve()
    assert threads == [threading.get_ident()]
