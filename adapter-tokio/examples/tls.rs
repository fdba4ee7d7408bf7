//! Connects over TLS with your own authority, and may log in with a client certificate.
//!
//!     cargo run --example tls rabbitmq-stream+tls://localhost ca.pem client.pem client.key
//!
//! With the URL alone, the broker's certificate is checked against the system's authorities.

use std::error::Error;
use std::fs::read;

use tickmq_tokio::Tls;
use tickmq_tokio::stream::Config;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let config = match &arguments[..] {
        [url] => Config::from_url(url)?.tls(Tls::default()),
        [url, ca] => Config::from_url(url)?.tls(Tls::default().ca_pem(read(ca)?)),
        [url, ca, certificate, key] => {
            let tls = Tls::default().ca_pem(read(ca)?).client_pem(read(certificate)?, read(key)?);
            // The certificate names the user, so there is no password.
            Config::from_url(url)?.tls(tls).external_auth()
        }
        _ => return Err("usage: tls URL [CA_PEM [CERTIFICATE_PEM KEY_PEM]]".into()),
    };

    let client = tickmq_tokio::connect(config).await?;
    client.create_stream("secrets").await?;
    let producer = client.producer("secrets").await?;
    producer.send("for the broker's eyes only").await?.await?;
    println!("confirmed over TLS");
    Ok(client.close().await?)
}
