"""Just enough MQTT 3.1.1 to stand between a client and a broker, or to be a thousand light clients."""

CONNECT, PUBLISH, PUBACK, SUBSCRIBE, SUBACK = 1, 3, 4, 8, 9


def packet(first_byte, body):
    """Return a packet: its first byte, the length of its body in groups of 7 bits, and the body."""
    length, size = bytearray(), len(body)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([first_byte, *length, size]) + body


def text(value):
    """Return an ASCII string as MQTT encodes it, after two bytes of length."""
    return len(value).to_bytes(2) + value.encode()


def take_packets(buffer):
    """Remove the whole packets from the start of a bytearray, and yield each one's first byte and its body."""
    while len(buffer) > 1:
        size = 0
        for at, byte in enumerate(buffer[1:5]):
            size |= (byte & 127) << 7 * at
            if byte < 128:
                break
        if byte >= 128 or len(buffer) < (end := at + 2 + size):
            return
        yield buffer[0], bytes(buffer[at + 2 : end])
        del buffer[:end]


def after_topic(body):
    """Return what follows the topic in a PUBLISH body: the payload, after two bytes of packet id at QoS 1."""
    return body[2 + int.from_bytes(body[:2]) :]
