//! Has the code in the README and the manual compiled as documentation tests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    amqp: "docs/amqp.md",
    readme: "README.md",
    embedding: "docs/embedding.md",
    guarantees: "docs/guarantees.md",
    disque: "docs/disque.md",
    runtimes: "docs/runtimes.md",
    streams: "docs/streams.md",
}
