from deltafin_pipe.readers.process import Pacer


def test_requests_queue_and_idle_time_earns_no_credit():
    pacer = Pacer(100)
    assert [pacer.finish_time(100, now) for now in (0, 0, 0.5, 60, 60)] == [1, 2, 3, 61, 62]
