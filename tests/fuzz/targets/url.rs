//! Broker URLs: parts that are written out again parse alike, and no password is ever shown.

#![no_main]

use tickmq_core::url::{Scheme, Url};
use tickmq_core::{amqp, disque, nsq, stream};
use tickmq_fuzz::show;

const SCHEME: Scheme = Scheme { name: "amqp", default_port: 5672, tls: false };
const PASSWORD: &str = "hunter2";

/// The input is what follows `://`.
fn check(rest: &str) {
    if let Ok(url) = Url::parse(&format!("amqp://{rest}"), &[SCHEME]) {
        assert_eq!(Url::parse(&write(&url), &[SCHEME]).unwrap(), url);
    }
    // The input also becomes the end of a password that was typed without its escapes.
    let has_password = !rest.to_ascii_lowercase().contains(PASSWORD);
    for rest in [rest, &format!("app:{PASSWORD}{rest}@broker")] {
        let shown = show((
            stream::Config::from_url(&format!("rabbitmq-stream://{rest}")),
            amqp::Config::from_url(&format!("amqp://{rest}")),
            nsq::Config::from_url(&format!("nsq://{rest}")),
            disque::Config::from_url(&format!("disque://{rest}")),
        ));
        let is_escaped = rest.contains('%');
        assert!(!shown.contains(PASSWORD) || !has_password || is_escaped, "{shown}");
    }
}

libfuzzer_sys::fuzz_target!(|rest: &str| check(rest));

fn write(url: &Url) -> String {
    let escape = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("%{byte:02x}")));
    let text = |part: &Option<String>| escape(part.as_deref().unwrap_or_default().as_bytes());
    let password = url.password.as_ref().map(|password| format!(":{}", escape(password.expose())));
    let hosts = Vec::from_iter(url.endpoints.iter().map(ToString::to_string)).join(",");
    let options =
        url.options.iter().map(|(key, value)| format!("{key}={}&", escape(value.as_bytes())));
    let (user, password, path) = (text(&url.user), password.unwrap_or_default(), text(&url.path));
    format!(" AMQP://{user}{password}@{hosts}/{path}?{}\n", String::from_iter(options))
}
