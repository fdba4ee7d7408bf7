//! What the nodes of one cluster share: an installation, a folder, certificates and an epmd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;
use std::{env, iter};

use super::token;
use crate::certificates::Certificates;
use crate::programs::cache;
use crate::{Process, TempDir, free_port, is_listening};

/// `tests/run` has the same default.
const DEFAULT_VERSION: &str = "4.2.5";
const PLUGINS: &str = "[rabbitmq_stream,rabbitmq_auth_mechanism_ssl,rabbitmq_auth_backend_oauth2].";
/// No busy waiting, which would starve the client; our own epmd; and loopback only.
const ERLANG_FLAGS: &str = "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false \
    -kernel inet_dist_use_interface {127,0,0,1}";

#[derive(Debug)]
pub(super) struct Host {
    _epmd: Process,
    epmd_port: u16,
    pub(super) certificates: Certificates,
    pub(super) folder: TempDir,
}

impl Host {
    pub(super) fn start() -> Arc<Self> {
        let folder = TempDir::new("rabbitmq");
        folder.write("enabled_plugins", PLUGINS);
        folder.write("advanced.config", token::advanced_config());
        let cookie = folder.write(".erlang.cookie", random_cookie());
        fs::set_permissions(cookie, Permissions::from_mode(0o400)).expect("a private cookie");

        let epmd_port = free_port();
        let mut epmd = installed("epmd");
        epmd.args(["-address", "127.0.0.1", "-port", &epmd_port.to_string()]);
        let epmd = Process::start(epmd, folder.path().join("epmd.log"));
        epmd.wait_until_ready(|| is_listening(epmd_port));
        Arc::new(Self { _epmd: epmd, epmd_port, certificates: Certificates::generate(), folder })
    }

    /// One of RabbitMQ's programs, set to use nothing outside this host's folder.
    pub(super) fn command(&self, program: &str) -> Command {
        let folder = self.folder.path();
        let mut command = installed(program);
        command
            .current_dir(folder)
            .env("HOME", folder)
            .env("LC_ALL", "C.UTF-8")
            .env("ERL_EPMD_PORT", self.epmd_port.to_string())
            .env("ERL_AFLAGS", ERLANG_FLAGS)
            .env("RABBITMQ_CONF_ENV_FILE", folder.join("none"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", folder.join("advanced.config"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", folder.join("enabled_plugins"))
            .env("RABBITMQ_MNESIA_BASE", folder.join("data"))
            .env("RABBITMQ_LOG_BASE", folder.join("log"));
        command
    }
}

/// A program of the chosen installation, or else one on `PATH`.
fn installed(program: &str) -> Command {
    let version = env::var("TICKMQ_RABBITMQ").unwrap_or_else(|_| DEFAULT_VERSION.to_owned());
    let prefix = cache().join(format!("rabbitmq-{version}"));
    // Packages put a wrapper on `PATH` that switches user, and the real scripts in these folders.
    let own =
        [prefix.join("lib/rabbitmq/sbin"), prefix.join("bin"), "/usr/lib/rabbitmq/bin".into()];
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(own.into_iter().chain(env::split_paths(&inherited)));
    let mut command = Command::new(program);
    command.env_clear().env("PATH", path.expect("folders without a colon"));
    command
}

fn random_cookie() -> String {
    iter::repeat_with(fastrand::alphanumeric).take(32).collect()
}
