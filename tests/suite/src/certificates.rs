//! A throwaway certificate authority, and certificates for a server and a client.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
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
