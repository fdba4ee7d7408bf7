//! nsqlookupd's HTTP: an answer means the same however the reads fall, and when written again.

#![no_main]

use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::nsq::wire::lookup::{AnswerReader, Query, encode_answer};
use tickmq_fuzz::written;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = read(input, usize::MAX);
    assert_eq!([1, 7].map(|read_bytes| read(input, read_bytes)), [whole.clone(), whole.clone()]);
    if let Some(nodes) = &whole {
        let encoded = written(|out| encode_answer(Some(nodes), out));
        assert_eq!(read(&encoded, usize::MAX), whole);
    }
    if let Ok(Some(query)) = Query::decode(input) {
        let encoded = written(|out| query.encode(&Endpoint::new("a", 4161), None, out));
        assert_eq!(Query::decode(&encoded).unwrap(), Some(query));
    }
});

fn read(answer: &[u8], read_bytes: usize) -> Option<Vec<Endpoint>> {
    let (mut reader, mut bytes) = (AnswerReader::new(16 << 20), BytesMut::new());
    for read in answer.chunks(read_bytes) {
        bytes.extend_from_slice(read);
        if let Some(listed) = reader.read(&mut bytes).ok()? {
            return Some(listed);
        }
    }
    reader.end().ok()?
}
