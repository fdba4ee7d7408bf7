//! What holds alike for all four protocols: how URLs are read, and how handles may be shared.

use std::fmt::Debug;

use tickmq_core::driver::Connect;
use tickmq_core::{Confirm, Confirms, Error, ErrorKind, Result, StateChanges};
use tickmq_core::{amqp, disque, nsq, stream};
use tickmq_sim::Sim;
use tickmq_sim::model::Model;

const PASSWORD: &str = "hunter2@/ ä";

/// URLs that reach the broker, each with an address that the configuration must then hold.
const ACCEPTED: [(&str, &str); 11] = [
    ("{scheme}://{login}@{host}:{port}", "{host}:{port}"),
    ("{SCHEME}://{login}@{HOST}:{port}", "{host}:{port}"),
    ("  {scheme}://{login}@{host}:{port} ", "{host}:{port}"),
    ("\n{scheme}://{login}@{host}:{port}\r\n", "{host}:{port}"),
    ("{scheme}://{login}@{host}:{port}/", "{host}:{port}"),
    ("{scheme}://{login}@{host}", "{host}:{port}"),
    ("{scheme}://{login}@{host}/?heartbeat=5", "{host}:{port}"),
    ("{scheme}://{user}:hunter2@%2f%20ä@{host}", "{host}:{port}"),
    ("{scheme}://{login}@down:7, {host}", "down:7"),
    ("{scheme}://{login}@[::1],{host}", "[::1]:{port}"),
    ("{scheme}://{login}@{host},[2001:DB8::1]:7/", "[2001:db8::1]:7"),
];

/// URLs that are refused, each with what the error must mention.
const REFUSED: [(&str, &str); 14] = [
    ("{login}@{host}", "must start with {scheme}://"),
    ("http://{login}@{host}", "must start with {scheme}://"),
    ("{scheme}://{user}:hunter2/x@{host}", "%2F"),
    ("{scheme}://{user}:hunter2?x@{host}", "%3F"),
    ("{scheme}://{user}:hunter2#x@{host}", "%23"),
    ("{scheme}://{user}:hunter2%ff@{host}", "%25"),
    ("{scheme}://guest:hunter2", "port"),
    ("{scheme}://{login}@", "host is missing"),
    ("{scheme}://{login}@::1", "brackets"),
    ("{scheme}://{login}@{host}:70000", "port"),
    ("{scheme}://{login}@{host}/hunter2/b", "path"),
    ("{scheme}://{login}@{host},{scheme}://other", "two URLs"),
    ("{scheme}://{host}?password=hunter2", "option"),
    ("{scheme}://{host}?heartbeat=hunter2", "heartbeat"),
];

/// Tries both tables on a broker that wants [`PASSWORD`] of `user`.
fn check_urls<M: Model, C: Connect + Debug>(
    (scheme, user, port): (&str, &str, u16),
    broker: M,
    from_url: fn(&str) -> Result<C>,
) {
    let host = format!("{}0", M::NAME);
    let fill = |template: &str| {
        let parts = [
            ("{login}", "{user}:hunter2%40%2F%20%C3%A4"),
            ("{user}", user),
            ("{scheme}", scheme),
            ("{SCHEME}", &scheme.to_uppercase()),
            ("{host}", &host),
            ("{HOST}", &host.to_uppercase()),
            ("{port}", &port.to_string()),
        ];
        parts.iter().fold(template.to_owned(), |text, (name, part)| text.replace(name, part))
    };
    let is_discreet = |shown: &dyn Debug| !format!("{shown:?}").contains("hunter2");

    for (url, cause) in REFUSED {
        let error = from_url(&fill(url)).expect_err(url);
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(error.to_string().contains(&fill(cause)), "{url}: {error}");
        assert!(is_discreet(&(&error, error.to_string())), "{url}: {error}");
    }
    Sim::new(0).run(async |sim| {
        let _broker = sim.start(broker);
        for (url, address) in ACCEPTED {
            let config = from_url(&fill(url)).expect(url);
            assert!(format!("{config:?}").contains(&fill(address)), "{url}: {config:?}");
            assert!(is_discreet(&config), "{url}");
            sim.connect(config).await.expect(url);
        }
        let wrong = from_url(&fill("{scheme}://{user}:hunter2@{host}"))?;
        let error = sim.connect(wrong).await.err().ok_or("a wrong password was accepted")?;
        assert_eq!(error.kind(), ErrorKind::Authentication);
        assert!(is_discreet(&(&error, error.to_string())), "{error}");
        Ok(())
    });
}

#[test]
fn urls_as_people_type_them_connect_alike_and_no_error_shows_the_password() {
    let broker = tickmq_sim::stream::Cluster::new(1).user("app", PASSWORD);
    check_urls(("rabbitmq-stream", "app", 5552), broker, stream::Config::from_url);

    let mut broker = tickmq_sim::amqp::Cluster::new(1);
    broker.set_password(PASSWORD);
    check_urls(("amqp", "guest", 5672), broker, amqp::Config::from_url);

    let broker = tickmq_sim::nsq::Cluster::new(1).auth(PASSWORD, "");
    check_urls(("nsq", "", 4150), broker, nsq::Config::from_url);

    let broker = tickmq_sim::disque::Cluster::new(1).password(0, PASSWORD);
    check_urls(("disque", "", 7711), broker, disque::Config::from_url);
}

#[test]
fn a_virtual_host_is_read_alike_by_both_rabbitmq_protocols() {
    let paths = [("", "/"), ("/", "/"), ("/%2F", "/"), ("/Shop/", "Shop"), ("/a%2fb%20c", "a/b c")];
    for (path, name) in paths {
        let streams = stream::Config::from_url(&format!("rabbitmq-stream://broker{path}"));
        let queues = amqp::Config::from_url(&format!("amqp://broker{path}"));
        for shown in [format!("{streams:?}"), format!("{queues:?}")] {
            assert!(shown.contains(&format!("virtual_host: {name:?}")), "{path}: {shown}");
        }
    }
}

/// Fails to compile unless each of the types has the bounds.
macro_rules! require {
    ([$($bounds:tt)*]: $($type:ty),* $(,)?) => {
        const _: () = {
            const fn check<T: $($bounds)* + 'static>() {}
            $(check::<$type>();)*
        };
    };
}

require!([Send + Sync + Clone]:
    stream::Config, stream::Client, stream::Producer, stream::SuperProducer, stream::Delivery,
    stream::RawConnection,
    amqp::Config, amqp::Client, amqp::Producer, amqp::Requester,
    nsq::Config, nsq::Client, nsq::Producer, nsq::ConsumerControl,
    disque::Config, disque::Client, disque::Producer, disque::Queue<String>,
    Error,
);

// A clone of one of these would take or settle what belongs to the original.
require!([Send + Sync]:
    stream::Consumer, stream::Chunk, stream::RoutedConfirm,
    amqp::Consumer, amqp::Delivery, amqp::Transaction,
    nsq::Consumer, nsq::Delivery,
    disque::Consumer, disque::Delivery, disque::Jobs<String>,
    Confirm, Confirms, StateChanges,
);

require!([Send]:
    stream::ClientMachine, amqp::ClientMachine, nsq::ClientMachine, disque::ClientMachine,
);
