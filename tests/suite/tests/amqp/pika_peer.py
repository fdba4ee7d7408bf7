"""Checks the message in one queue against its own idea of it, and publishes that to another."""

import datetime
import decimal
import queue
import sys

import pika

port, inbox, outbox = sys.argv[1:]
headers = {
    "a-void": None,
    "b-bool": True,
    "c-i8": -2,
    "d-u8": 254,
    "e-i16": -300,
    "f-u16": 65000,
    "g-i32": -70000,
    "h-u32": 4000000000,
    "i-i64": -5000000000,
    "j-f32": 1.5,
    "k-f64": -2.25,
    "l-decimal": decimal.Decimal("123.45"),
    "m-timestamp": datetime.datetime(2023, 11, 14, 22, 13, 20, tzinfo=datetime.timezone.utc),
    "n-text": "grüße",
    "o-not-utf8": b"\xff\xfe",
    "p-bytes": b"\x00\x01",
    "q-array": [1, "two"],
    "r-table": {"inner": {"deep": False}},
}
expected = pika.BasicProperties(
    content_type="application/json",
    content_encoding="identity",
    headers=headers,
    delivery_mode=2,
    priority=5,
    correlation_id="call-1",
    reply_to="answers",
    expiration="600000",
    message_id="message-1",
    timestamp=1700000001,
    type="order.placed",
    user_id="guest",
    app_id="shop",
    cluster_id="west",
)

with pika.Connection(pika.ConnectionParameters("127.0.0.1", int(port))) as connection:
    channel = connection.channel()
    _, received, body = channel.basic_get(inbox, auto_ack=True)
    assert body == b"\x00to pika", body
    assert vars(received) == vars(expected), vars(received)

    confirms = queue.Queue()
    channel.confirm_delivery(confirms.put)
    channel.basic_publish("", outbox, b"\x00from pika", expected, mandatory=True)
    assert isinstance(confirms.get(timeout=60).method, pika.spec.Basic.Ack)
