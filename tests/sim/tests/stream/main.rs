//! The Streams client on the model cluster, in virtual time.

mod bad_data;
mod cluster;
mod connections;
mod consuming;
mod corners;
mod determinism;
mod fixtures;
mod groups;
mod planted;
mod publishing;
mod random;
mod sharing;
mod strictness;
mod waiting;
