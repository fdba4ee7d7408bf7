//! A throwaway certificate authority, and certificates for a server and a client.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tickmq_core::Tls;

use crate::{TempDir, unique};

/// PEM files in a temporary folder.
#[derive(Debug)]
pub struct Certificates {
    /// The authority that signed the other two.
    pub ca: PathBuf,
    /// Valid for `localhost` and `127.0.0.1`.
    pub server: Identity,
    /// Its common name is `guest`.
    pub client: Identity,
    _folder: TempDir,
}

/// A certificate and its private key.
#[derive(Debug)]
pub struct Identity {
    /// The certificate's file.
    pub certificate: PathBuf,
    /// The key's file.
    pub key: PathBuf,
}

impl Certificates {
    /// Makes a new authority, unrelated to any other.
    pub fn generate() -> Self {
        let folder = TempDir::new("certificates");
        let (mut authority, key) = request(&unique("authority"), &[]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, key).expect("an authority");
        let issue = |name: &str, hosts: &[&str]| {
            let (subject, key) = request(name, hosts);
            let certificate = subject.signed_by(&key, &authority).expect("a certificate");
            Identity {
                certificate: folder.write(&format!("{name}.pem"), certificate.pem()),
                key: folder.write(&format!("{name}.key"), key.serialize_pem()),
            }
        };
        Self {
            ca: folder.write("ca.pem", authority.pem()),
            server: issue("localhost", &["localhost", "127.0.0.1"]),
            client: issue("guest", &[]),
            _folder: folder,
        }
    }

    /// What a model broker needs to serve TLS as the server.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        let chain = CertificateDer::from_pem_file(&self.server.certificate).expect("a certificate");
        let key = PrivateKeyDer::from_pem_file(&self.server.key).expect("a key");
        #[allow(deprecated, reason = "the provider that the client uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![chain], key));
        Arc::new(config.expect("a usable certificate"))
    }

    /// Settings that trust this authority.
    pub fn tls(&self) -> Tls {
        Tls::default().ca_pem(read(&self.ca))
    }

    /// Settings that trust this authority and present the client's certificate.
    pub fn mutual_tls(&self) -> Tls {
        self.tls().client_pem(read(&self.client.certificate), read(&self.client.key))
    }
}

fn request(common_name: &str, hosts: &[&str]) -> (CertificateParams, KeyPair) {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut subject = CertificateParams::new(hosts).expect("valid host names");
    subject.distinguished_name.push(DnType::CommonName, common_name);
    (subject, KeyPair::generate().expect("a key"))
}

fn read(path: &PathBuf) -> Vec<u8> {
    fs::read(path).expect("a file that was just written")
}
