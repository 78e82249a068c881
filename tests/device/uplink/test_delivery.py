import random
from pathlib import Path

import pytest

from mixres_device.spool.batch import Batch
from mixres_device.uplink.delivery import MAX_IN_FLIGHT, Delivery
from mixres_shared.wire.control import Receipt

BATCHES = [Batch(Path(str(number)), "0" * 16, number, "summaries", 1, size=1000) for number in range(10)]


def digest(batch):
    return f"{batch.number:032}"


def send_due(delivery, now, batches=BATCHES):
    due = delivery.due(batches, now)
    for batch in due:
        delivery.on_sent(batch, digest(batch), now)
    return [batch.number for batch in due]


@pytest.fixture
def delivery():
    heard = Delivery(random.Random(0))
    heard.on_answer(0)
    return heard


def test_until_ingest_answers_only_probes_go_and_ever_more_seldom():
    delivery = Delivery(random.Random(0))
    probes = [now for now in range(600) if delivery.should_probe(now)]
    assert send_due(delivery, 600) == []
    assert probes[:2] == [0, 1]
    assert 30 <= probes[-1] - probes[-2] <= 60


def test_a_bounded_number_of_batches_await_a_receipt(delivery):
    assert send_due(delivery, 0) == list(range(MAX_IN_FLIGHT))
    assert send_due(delivery, 1) == []
    assert delivery.on_receipt(Receipt(status="stored", batch=digest(BATCHES[1])), 1) is BATCHES[1]
    assert send_due(delivery, 1, [each for each in BATCHES if each.number != 1]) == [MAX_IN_FLIGHT]


def test_only_a_receipt_with_the_batchs_digest_settles_it(delivery):
    send_due(delivery, 0)
    assert delivery.on_receipt(Receipt(status="stored", number=0, batch="f" * 32), 1) is None
    assert delivery.on_receipt(Receipt(status="retry", batch=digest(BATCHES[0])), 1) is None
    assert delivery.on_receipt(Receipt(status="rejected", batch=digest(BATCHES[0])), 1) is BATCHES[0]


def test_a_missing_receipt_leads_to_a_probe_and_then_a_resend(delivery):
    send_due(delivery, 0, BATCHES[:1])
    assert send_due(delivery, 60, BATCHES[:1]) == []
    assert delivery.should_probe(60)
    delivery.on_answer(0)
    assert send_due(delivery, 62, BATCHES[:1]) == [0]


def test_retries_back_off_with_jitter():
    def times_of_sending(seed):
        delivery, times = Delivery(random.Random(seed)), []
        delivery.on_answer(0)
        for now in range(2000):
            if send_due(delivery, now, BATCHES[:1]):
                times.append(now)
                delivery.on_receipt(Receipt(status="retry", batch=digest(BATCHES[0])), now)
        return times

    times = times_of_sending(0)
    assert times[1] <= 2
    assert 150 <= times[-1] - times[-2] <= 301
    assert times != times_of_sending(1)


def test_a_device_waits_for_the_turn_that_ingest_gives_it():
    delivery = Delivery()
    delivery.on_answer(100, wait_seconds=7)
    assert (send_due(delivery, 106, BATCHES[:1]), send_due(delivery, 107, BATCHES[:1])) == ([], [0])
