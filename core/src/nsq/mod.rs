//! NSQ.
