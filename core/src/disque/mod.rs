//! Disque.
