//! What stands between a socket and a machine: buffers, then TLS, then compression.

#[cfg(feature = "deflate")]
mod deflate;
#[cfg(feature = "snappy")]
mod snappy;
#[cfg(feature = "tls")]
mod tls;

use std::fmt::Debug;

use bytes::BytesMut;

use crate::buffer::{ReadBuffer, WriteQueue};
use crate::machine::Layer;
use crate::{Error, ErrorKind, Result};

/// The buffers and layers of one connection. With no layer it copies nothing.
///
/// Inward: read into [`for_reading`](Self::for_reading), call [`decode`](Self::decode), and give
/// [`received`](Self::received) to the machine; repeat the last two while `decode` says so.
///
/// Outward: let the machine fill [`for_transmit`](Self::for_transmit), then write what
/// [`encode`](Self::encode) returns. Call `encode` after reads too, since TLS answers by itself.
#[derive(Debug, Default)]
pub struct Link {
    socket: Buffers,
    /// Nearest the socket first, each with the buffers on its far side.
    layers: Vec<(Box<dyn Transform>, Buffers)>,
}

#[derive(Debug, Default)]
struct Buffers {
    incoming: ReadBuffer,
    outgoing: WriteQueue,
}

/// One layer's two directions.
trait Transform: Debug + Send {
    /// Moves bytes inward and says whether any moved. Each call adds a bounded amount, so that a
    /// stream that inflates enormously meets the machine's limits before it fills memory.
    fn decode(&mut self, input: &mut BytesMut, output: &mut ReadBuffer) -> Result<bool>;

    /// Moves all of `input` outward, flushed.
    fn encode(&mut self, input: &mut WriteQueue, output: &mut WriteQueue) -> Result<()>;

    /// Makes the next `encode` tell the peer that the stream ends on purpose.
    fn finish(&mut self) {}
}

impl Link {
    /// Adds a layer. Bytes that the machine left unread pass through it; those queued do not.
    pub fn upgrade(&mut self, layer: &Layer) -> Result<()> {
        self.layers.push((new_transform(layer)?, Buffers::default()));
        Ok(())
    }

    /// Adds the server's side of TLS, for a broker built on this crate, such as the simulator's.
    #[cfg(feature = "tls")]
    pub fn accept_tls(&mut self, config: std::sync::Arc<rustls::ServerConfig>) -> Result<()> {
        self.layers.push((Box::new(tls::TlsLayer::accept(config)?), Buffers::default()));
        Ok(())
    }

    /// Where to append one read from the socket, within the spare capacity.
    pub fn for_reading(&mut self) -> &mut BytesMut {
        self.socket.incoming.for_reading()
    }

    /// Moves bytes inward through the layers, and says whether another call may give more.
    pub fn decode(&mut self) -> Result<bool> {
        let mut near = &mut self.socket;
        let mut moved = false;
        for (transform, far) in &mut self.layers {
            moved |= transform.decode(near.incoming.filled(), &mut far.incoming)?;
            near = far;
        }
        Ok(moved)
    }

    /// The bytes for [`Machine::receive`](crate::machine::Machine::receive).
    pub fn received(&mut self) -> &mut BytesMut {
        self.innermost().incoming.filled()
    }

    /// The queue for [`Machine::transmit`](crate::machine::Machine::transmit).
    pub fn for_transmit(&mut self) -> &mut WriteQueue {
        &mut self.innermost().outgoing
    }

    /// Moves bytes outward through the layers, and returns those for the socket.
    pub fn encode(&mut self) -> Result<&mut WriteQueue> {
        for at in (0..self.layers.len()).rev() {
            let (nearer, rest) = self.layers.split_at_mut(at);
            let near = nearer.last_mut().map_or(&mut self.socket, |(_, buffers)| buffers);
            let (transform, far) = &mut rest[0];
            transform.encode(&mut far.outgoing, &mut near.outgoing)?;
        }
        Ok(&mut self.socket.outgoing)
    }

    /// Makes the next [`encode`](Self::encode) end each layer politely.
    pub fn finish(&mut self) {
        // What is queued must come before the end. A failure shows again in the next `encode`.
        let _ = self.encode();
        self.layers.iter_mut().for_each(|(transform, _)| transform.finish());
    }

    fn innermost(&mut self) -> &mut Buffers {
        self.layers.last_mut().map_or(&mut self.socket, |(_, buffers)| buffers)
    }
}

fn new_transform(layer: &Layer) -> Result<Box<dyn Transform>> {
    #[allow(unused_variables, reason = "a build may have every layer")]
    let missing = |feature: &str| -> Result<Box<dyn Transform>> {
        let message = format!("tickmq was built without the feature `{feature}`");
        Err(Error::new(ErrorKind::Unsupported, message))
    };
    match layer {
        #[cfg(feature = "tls")]
        Layer::Tls(settings, endpoint) => Ok(Box::new(tls::TlsLayer::new(settings, endpoint)?)),
        #[cfg(not(feature = "tls"))]
        Layer::Tls(..) => missing("tls"),
        #[cfg(feature = "snappy")]
        Layer::Snappy => Ok(Box::new(snappy::SnappyLayer::new())),
        #[cfg(not(feature = "snappy"))]
        Layer::Snappy => missing("snappy"),
        #[cfg(feature = "deflate")]
        Layer::Deflate(level) => Ok(Box::new(deflate::DeflateLayer::new(*level))),
        #[cfg(not(feature = "deflate"))]
        Layer::Deflate(_) => missing("deflate"),
    }
}

#[cfg(any(feature = "snappy", feature = "deflate"))]
fn corrupt(format: &str, cause: std::io::Error) -> Error {
    Error::from_cause(ErrorKind::Protocol, cause).context(format_args!("bad {format} stream"))
}
