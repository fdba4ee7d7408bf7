//! nsqlookupd's HTTP: an answer means the same however much of it has come, and when written again.

#![no_main]

use tickmq_core::Endpoint;
use tickmq_core::nsq::wire::lookup::{Query, decode_answer, encode_answer};
use tickmq_fuzz::written;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = decode_answer(input, true).ok().flatten();
    for len in [input.len() / 2, input.len().saturating_sub(1), input.len()] {
        if let Ok(Some(early)) = decode_answer(&input[..len], false) {
            assert_eq!(Some(early), whole);
        }
    }
    if let Some(nodes) = &whole {
        let encoded = written(|out| encode_answer(Some(nodes), out));
        assert_eq!(decode_answer(&encoded, false).unwrap(), whole);
    }
    if let Ok(Some(query)) = Query::decode(input) {
        let encoded = written(|out| query.encode(&Endpoint::new("a", 4161), None, out));
        assert_eq!(Query::decode(&encoded).unwrap(), Some(query));
    }
});
