//! The TLS layer, on rustls.

use std::fmt::Debug;
use std::io::{self, BufRead, IoSlice, Write};
use std::ops::DerefMut;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConfig, ServerConnection,
};

use super::Transform;
use crate::buffer::{ReadBuffer, WriteQueue};
use crate::tls::Rustls;
use crate::{Endpoint, Error, ErrorKind, Result, Tls};

/// Encrypting this much at a time keeps the records in the cache until they are queued.
const PLAINTEXT_STEP_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct TlsLayer<C> {
    session: C,
    /// Whether the peer has sent plaintext, and so has accepted this side's certificate too.
    has_worked: bool,
}

impl TlsLayer<ClientConnection> {
    pub(super) fn new(settings: &Tls, endpoint: &Endpoint) -> Result<Self> {
        let Rustls(config) = match settings.built.get() {
            Some(built) => built,
            None => {
                let config = Rustls(Arc::new(build_config(settings)?));
                settings.built.get_or_init(|| config)
            }
        };
        let name = settings.server_name.as_deref().unwrap_or(endpoint.host());
        let name = ServerName::try_from(name.to_owned()).map_err(failure("the server name"))?;
        let mut session = ClientConnection::new(config.clone(), name).map_err(session_failure)?;
        session.set_buffer_limit(None);
        Ok(Self { session, has_worked: false })
    }
}

impl TlsLayer<ServerConnection> {
    pub(super) fn accept(config: Arc<ServerConfig>) -> Result<Self> {
        let mut session = ServerConnection::new(config).map_err(session_failure)?;
        session.set_buffer_limit(None);
        Ok(Self { session, has_worked: false })
    }
}

impl<C, Side> TlsLayer<C>
where
    C: DerefMut<Target = ConnectionCommon<Side>>,
{
    fn decrypt(&mut self, input: &mut BytesMut, output: &mut ReadBuffer) -> Result<()> {
        while !input.is_empty() {
            match self.session.read_tls(&mut &input[..]).map_err(failure("a TLS record"))? {
                // Nothing counts after the peer's close_notify.
                0 => input.clear(),
                taken => input.advance(taken),
            }
            let processed = self.session.process_new_packets();
            let mut reader = self.session.reader();
            while let Ok(plaintext @ [_, ..]) = reader.fill_buf() {
                self.has_worked = true;
                output.put_slice(plaintext);
                let len = plaintext.len();
                reader.consume(len);
            }
            match processed {
                Err(error) if self.has_worked => return Err(failure("a TLS record")(error)),
                processed => processed.map_err(session_failure)?,
            };
        }
        Ok(())
    }
}

impl<C, Side> Transform for TlsLayer<C>
where
    C: DerefMut<Target = ConnectionCommon<Side>> + Debug + Send,
{
    fn decode(&mut self, input: &mut BytesMut, output: &mut ReadBuffer) -> Result<bool> {
        match self.decrypt(input, output) {
            // The kind `Tls` means that trying again is no use. Here the settings are proven.
            Err(error) if self.has_worked => Err(error.with_kind(ErrorKind::ConnectionLost)),
            decrypted => decrypted.map(|()| false),
        }
    }

    fn encode(&mut self, input: &mut WriteQueue, output: &mut WriteQueue) -> Result<()> {
        loop {
            while self.session.wants_write() {
                self.session.write_tls(&mut Appender(output)).map_err(failure("a TLS record"))?;
            }
            if input.is_empty() {
                return Ok(());
            }
            let mut slices = [IoSlice::new(&[]); 16];
            let step = input.take(PLAINTEXT_STEP_BYTES);
            let count = step.chunks_vectored(&mut slices);
            let taken = self.session.writer().write_vectored(&slices[..count]);
            input.advance(taken.map_err(failure("a TLS record"))?);
        }
    }

    fn finish(&mut self) {
        self.session.send_close_notify();
    }
}

struct Appender<'a>(&'a mut WriteQueue);

impl Write for Appender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.put_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn build_config(settings: &Tls) -> Result<ClientConfig> {
    let authorities = match &settings.ca_pem {
        Some(pem) => certificates(pem, "the CA certificates")?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    if roots.add_parsable_certificates(authorities).0 == 0 {
        let message = "no usable CA certificate was found; give one with Tls::ca_pem";
        return Err(Error::new(ErrorKind::Tls, message));
    }
    #[allow(deprecated, reason = "for post-quantum key exchange, see `Tls::from_rustls`")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(session_failure)?
        .with_root_certificates(roots);
    let Some((chain, key)) = &settings.client_pem else {
        return Ok(builder.with_no_client_auth());
    };
    // The parser's own error can quote the key.
    let key = PrivateKeyDer::from_pem_slice(key.expose())
        .map_err(|_| Error::new(ErrorKind::Tls, "the client key is not an unencrypted PEM key"))?;
    let chain = certificates(chain, "the client certificate")?;
    builder.with_client_auth_cert(chain, key).map_err(failure("the client certificate"))
}

fn certificates(pem: &[u8], what: &'static str) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(failure(what))
}

fn session_failure(error: rustls::Error) -> Error {
    let context = match error {
        rustls::Error::InvalidMessage(_) => "the peer does not seem to speak TLS on this port",
        rustls::Error::InvalidCertificate(_) => "the broker's certificate is not trusted",
        _ => "TLS failed",
    };
    Error::from_cause(ErrorKind::Tls, error).context(context)
}

fn failure<E>(what: &'static str) -> impl FnOnce(E) -> Error
where
    E: std::error::Error + Send + Sync + 'static,
{
    move |error| Error::from_cause(ErrorKind::Tls, error).context(format_args!("cannot use {what}"))
}
