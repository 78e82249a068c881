from mixres_ingest.receive import inbox
from mixres_ingest.receive.inbox import Inbox
from mixres_shared.wire.control import Receipt
from mixres_shared.wire.transport import Assembler, split


def test_a_device_waits_behind_one_message_of_a_flood_and_the_inbox_is_bounded():
    box = Inbox()
    for _ in range(5000):
        box.put("mixres/f/up/flood/batch", bytes(100_000))
    box.put("mixres/f/up/quiet/batch", b"")
    assert box.dropped == 5000 - inbox.MAX_DEVICE_MESSAGES
    assert [box.take(0)[0].device for _ in range(3)] == ["flood", "quiet", "flood"]


def test_a_flood_of_parts_that_never_finish_does_not_push_out_anothers():
    assembler = Assembler(max_bytes=10**6)
    first, last = split("batch", whole := Receipt(status="stored").encode(bytes(150_000)))
    assembler.add("quiet", *first)
    for size in range(150_001, 150_050):
        assembler.add("flood", *next(split("batch", Receipt(status="stored").encode(bytes(size)))))
    assert assembler.add("quiet", *last) == ("batch", whole)
