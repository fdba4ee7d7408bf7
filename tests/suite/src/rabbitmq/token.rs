//! OAuth 2 tokens that the test nodes accept.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use ring::hmac;

const KEY: &[u8] = b"known only to nodes made for a test";

/// A password that lets `user` do anything for `lifetime`, rounded up to a whole second.
pub fn token(user: &str, lifetime: Duration) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock after 1970");
    let expiry = (now + lifetime).as_secs() + 1;
    let scope = "rabbitmq.configure:*/* rabbitmq.read:*/* rabbitmq.write:*/*";
    let claims = format!(r#"{{"sub":"{user}","aud":"rabbitmq","exp":{expiry},"scope":"{scope}"}}"#);
    let header = r#"{"alg":"HS256","typ":"JWT","kid":"test"}"#;
    let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(claims));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY), signed.as_bytes());
    format!("{signed}.{}", BASE64.encode(signature))
}

/// The settings that make a node trust these tokens. `rabbitmq.conf` cannot hold a symmetric key.
pub(super) fn advanced_config() -> String {
    r#"[{rabbitmq_auth_backend_oauth2, [
        {resource_server_id, <<"rabbitmq">>},
        {key_config, [{signing_keys, #{<<"test">> =>
            {map, #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"KEY">>}}}}]}
    ]}]."#
        .replace("KEY", &BASE64.encode(KEY))
}
