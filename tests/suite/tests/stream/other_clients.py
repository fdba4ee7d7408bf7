"""The other end of the tests in python.rs: COMMAND PORT STREAM [COUNT]."""

import asyncio
import sys

import pika
import rstream
from rstream import AMQPMessage, CompressionType, Properties

HOST = "127.0.0.1"
LOGIN = {"username": "guest", "password": "guest"}


def numbered(number):
    return AMQPMessage(
        body=str(number).encode(),
        properties=Properties(message_id=f"id-{number}", subject="Grüße"),
        application_properties={"negative": -7, "text": "emea"},
    )


async def rstream_write(port, stream):
    """Writes 0 to 9 one by one, 10 to 19 as a plain sub-entry, and 20 to 29 as a gzip one."""
    async with rstream.Producer(HOST, port, **LOGIN) as producer:
        for number in range(10):
            await producer.send_wait(stream, numbered(number))
        confirms = asyncio.Queue()
        for first, codec in [(10, CompressionType.No), (20, CompressionType.Gzip)]:
            batch = [numbered(number) for number in range(first, first + 10)]
            await producer.send_sub_entry(stream, batch, codec, on_publish_confirm=confirms.put)
            assert (await confirms.get()).is_confirmed


async def rstream_read(port, stream, count):
    """Prints the offset, body, subject and one application property of each message."""
    received = asyncio.Queue()
    async with rstream.Consumer(HOST, port, **LOGIN) as consumer:
        await consumer.subscribe(
            stream,
            lambda message, context: received.put_nowait((context.offset, message)),
            decoder=rstream.amqp_decoder,
        )
        for _ in range(count):
            offset, message = await received.get()
            subject = message.properties.subject.decode()
            negative = message.application_properties[b"negative"]
            print(offset, bytes(message.body).decode(), subject, negative)


async def pika_write(port, stream):
    """Writes one message over AMQP 0-9-1."""
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, port)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        properties = pika.BasicProperties(content_type="text/plain", headers={"negative": -7})
        channel.basic_publish("", stream, b"from pika", properties, mandatory=True)


async def pika_read(port, stream, count):
    """Prints the offset, body and one header of each message, read over AMQP 0-9-1."""
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, port)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=count)
        deliveries = channel.consume(stream, arguments={"x-stream-offset": "first"})
        for _ in range(count):
            _, properties, body = next(deliveries)
            headers = properties.headers
            print(int(headers["x-stream-offset"]), body.decode(), int(headers["negative"]))


if __name__ == "__main__":
    command, port, stream, *counts = sys.argv[1:]
    sys.stdout.reconfigure(encoding="utf-8")
    work = globals()[command](int(port), stream, *map(int, counts))
    asyncio.run(asyncio.wait_for(work, 60))
