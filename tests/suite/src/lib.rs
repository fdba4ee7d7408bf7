//! Scenarios written once and run on every adapter.
