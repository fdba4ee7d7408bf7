//! Has the code in the README and the manual compiled as documentation tests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    amqp: "docs/amqp.md",
    architecture: "docs/architecture.md",
    configuration: "docs/configuration.md",
    disque: "docs/disque.md",
    embedding: "docs/embedding.md",
    flow_control: "docs/flow-control.md",
    guarantees: "docs/guarantees.md",
    nsq: "docs/nsq.md",
    performance: "docs/performance.md",
    runtimes: "docs/runtimes.md",
    simulation: "docs/simulation.md",
    streams: "docs/streams.md",
    testing: "docs/testing.md",
}
