//! tickmq beside its peers and a bare socket. `docs/performance.md` gives the method.
//!
//! Each protocol has a module that lists its [`Cell`](harness::Cell)s and starts its server.

pub mod harness;

use harness::Protocol;

/// The protocols of this build.
pub fn protocols() -> Vec<Protocol> {
    vec![]
}
