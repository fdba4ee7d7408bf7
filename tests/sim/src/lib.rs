//! A deterministic simulator and in-memory brokers.
