//! The Snappy and DEFLATE layers: any bytes inflate in bounded steps, and what is sent arrives.
//!
//! The input is a byte that chooses the layer and the size of a read, and then the stream.

#![no_main]

use tickmq_core::Result;
use tickmq_core::link::Link;
use tickmq_core::machine::Layer;
use tickmq_fuzz::written;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [settings, ref bytes @ ..] = *input else { return };
    let layer = if settings & 1 == 0 { Layer::Snappy } else { Layer::Deflate(1) };
    let read_bytes = 1 << (settings >> 1 & 7);
    let (whole, in_pieces) = (inflate(&layer, bytes, 4096), inflate(&layer, bytes, read_bytes));
    assert_eq!(whole.ok(), in_pieces.ok());

    let mut sender = link(&layer);
    sender.for_transmit().put_slice(bytes);
    let packed = written(|out| out.append(sender.encode().unwrap()));
    assert_eq!(inflate(&layer, &packed, read_bytes).unwrap(), bytes);
});

fn inflate(layer: &Layer, packed: &[u8], read_bytes: usize) -> Result<Vec<u8>> {
    let (mut link, mut plain) = (link(layer), Vec::new());
    for read in packed.chunks(read_bytes) {
        link.for_reading().extend_from_slice(read);
        while link.decode()? {
            assert!(link.received().len() <= 64 << 10);
            plain.extend_from_slice(&link.received().split());
        }
    }
    Ok(plain)
}

fn link(layer: &Layer) -> Link {
    let mut link = Link::default();
    link.upgrade(layer).unwrap();
    link
}
