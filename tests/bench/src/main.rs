//! tickmq beside its peers and a bare socket.

fn main() {}
