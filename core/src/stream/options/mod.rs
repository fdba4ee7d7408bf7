//! What streams, producers and consumers can be asked to be, and which names are usable.

mod consumer;
mod producer;
mod stream;

pub use consumer::{ConsumerOptions, CreditPolicy, Filter, FlowControl, Group, Tracking};
pub use producer::{Batching, ProducerOptions};
pub use stream::StreamOptions;

use crate::{Error, Result};

/// The name of a stream or super stream that may already exist.
pub(super) fn check_stream_name(name: &str) -> Result<()> {
    check_name(name, "a stream name")
}

/// The name under which a producer's sequence or a consumer's offset is stored.
pub(super) fn check_reference(name: &str) -> Result<()> {
    check_name(name, "a producer or consumer name")
}

/// The broker accepts these names and then fails in ways that never mention them.
pub(super) fn check_new_stream_name(name: &str, virtual_host: &str) -> Result<()> {
    const MAX_WITH_VIRTUAL_HOST: usize = 234;
    check_stream_name(name)?;
    let fault = if name.contains(['\r', '\n']) {
        "a stream name may not hold a line break"
    } else if name.starts_with("amq.") {
        "a stream name may not start with \"amq.\""
    } else if name.len() + virtual_host.len() > MAX_WITH_VIRTUAL_HOST {
        "a stream name and its virtual host may have 234 bytes together"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault).about(name))
}

fn check_name(name: &str, what: &str) -> Result<()> {
    match name.len() {
        1..=255 => Ok(()),
        len => Err(Error::invalid(format!("{what} must have 1 to 255 bytes, not {len}"))),
    }
}
