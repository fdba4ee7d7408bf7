//! URLs and settings.

use std::time::Duration;

use tickmq_core::nsq::{ClientMachine, Compression, Config};
use tickmq_core::time::Time;

use crate::script::Script;

#[test]
fn a_url_sets_what_identify_asks_for_and_hides_its_secret() {
    let config =
        Config::from_url("nsq+tls://:hunter2@a,b:1?compression=Deflate&heartbeat=3").unwrap();
    let identify = config.identify();
    assert!(identify.tls_v1 && identify.deflate && !identify.snappy);
    assert_eq!((identify.heartbeat_interval, identify.deflate_level), (Some(3000), Some(6)));
    let machine = format!("{:?}", ClientMachine::new(config, 0, Time::ZERO).unwrap());
    assert!(!machine.contains("hunter2") && !machine.contains("104, 117"), "{machine}");
}

#[test]
fn each_scheme_dials_its_usual_port() {
    assert_eq!(Script::start(Config::from_url("nsq://a").unwrap()).dialled(), ["a:4150"]);
    let mut script = Script::start(Config::from_url("nsqlookupd://a,b,a").unwrap());
    assert_eq!(script.dialled(), ["a:4161", "b:4161"]);
}

#[test]
fn a_mistake_in_a_url_or_setting_is_named() {
    for (url, cause) in [
        ("http://a:4151", "nsq://"),
        ("nsq://hunter2@a", "nsq://:secret@host"),
        ("nsq://a/events", "no path"),
        ("nsq://a?compression=zip", "snappy, deflate or none"),
        ("nsq://a?snappy=1", "heartbeat, compression"),
    ] {
        let message = Config::from_url(url).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    let config = || Config::from_url("nsq://a").unwrap();
    for (config, cause) in [
        (config().heartbeat(Duration::from_millis(999)), "heartbeat"),
        (config().compression(Compression::Deflate(10)), "level"),
        (config().max_body_bytes(usize::MAX), "size limits"),
        (config().request_timeout(Duration::ZERO), "timeouts"),
        (config().secret(""), "secret"),
    ] {
        let message = ClientMachine::new(config, 0, Time::ZERO).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
