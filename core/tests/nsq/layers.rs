//! The Snappy and DEFLATE layers of a link.

use tickmq_core::ErrorKind;
use tickmq_core::bytes::Buf;
use tickmq_core::link::Link;
use tickmq_core::machine::Layer;

use crate::script::through;

const LAYERS: [Layer; 2] = [Layer::Snappy, Layer::Deflate(6)];

fn link(layer: &Layer) -> Link {
    let mut link = Link::default();
    link.upgrade(layer).unwrap();
    link
}

fn compress(link: &mut Link, plain: &[u8]) -> Vec<u8> {
    link.for_transmit().put_slice(plain);
    let out = link.encode().unwrap();
    out.copy_to_bytes(out.len()).into()
}

#[test]
fn each_write_can_be_read_at_once_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(3);
    for layer in LAYERS {
        let (mut writer, mut reader) = (link(&layer), link(&layer));
        for len in [1, 4, 65_535, 65_536, 65_537, 200_000, 21] {
            let alphabet = rng.choice([2, u8::MAX]).unwrap();
            let plain: Vec<u8> = (0..len).map(|_| rng.u8(..alphabet)).collect();
            let compressed = compress(&mut writer, &plain);
            let reads = compressed.chunks(rng.usize(1..=len.min(9000)));
            let read: Vec<u8> = reads.flat_map(|it| through(&mut reader, it).unwrap()).collect();
            assert!(read == plain, "{layer:?}, {len} bytes");
            assert!(compress(&mut writer, b"").is_empty());
        }
    }
}

#[test]
fn the_streams_start_and_end_as_nsqd_needs() {
    assert!(compress(&mut link(&LAYERS[0]), b"NOP\n").starts_with(b"\xff\x06\0\0sNaPpY"));
    assert!(compress(&mut link(&LAYERS[1]), b"NOP\n").ends_with(b"\0\0\xff\xff"));
}

#[test]
fn a_stream_that_inflates_enormously_comes_a_step_at_a_time() {
    for layer in LAYERS {
        let compressed = compress(&mut link(&layer), &vec![0; 2 << 20]);
        let mut reader = link(&layer);
        reader.for_reading().extend_from_slice(&compressed);
        let mut total = 0;
        while reader.decode().unwrap() {
            assert!(reader.received().len() <= 64 << 10);
            total += reader.received().split().len();
        }
        assert_eq!(total, 2 << 20);
    }
}

#[test]
fn snappy_skips_padding_and_refuses_damage() {
    let good = compress(&mut link(&Layer::Snappy), b"NOP\n");
    let (identifier, chunk) = good.split_at(10);
    let read = |parts: &[&[u8]]| through(&mut link(&Layer::Snappy), &parts.concat());
    assert_eq!(read(&[identifier, b"\x80\x01\0\0x", identifier, chunk]).unwrap(), b"NOP\n");
    let wrong_checksum = [&chunk[..4], &[0; 4], &chunk[8..]].concat();
    for damaged in [&wrong_checksum[..], b"\x02\x01\0\0x", b"\x00\xff\xff\xff"] {
        assert_eq!(read(&[identifier, damaged]).unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert!(read(&[chunk]).is_err());
}

#[test]
fn deflate_refuses_damage_and_bytes_after_its_end() {
    for damaged in [&b"\x07\xff"[..], b"\x03\x00more"] {
        let read = through(&mut link(&Layer::Deflate(1)), damaged);
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Protocol);
    }
}
