//! NSQ's codec and machines, against real captures and scripted peers.

#![cfg(all(feature = "nsq", feature = "snappy", feature = "deflate"))]

mod captures;
mod config;
mod consumer;
mod layers;
mod producer;
mod properties;
mod script;
#[path = "../support/mod.rs"]
mod support;
