//! One request of OTLP over HTTP, and what its reply means.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use hsatrace_trace::{secrets::mask, text::cut};
use opentelemetry_proto::tonic::{
    collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs},
    resource::v1::Resource,
};
use percent_encoding::percent_decode_str;
use prost::Message;
use serde_json::json;

use super::event::attributes;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 1 << 16;
const MAX_REASON_CHARS: usize = 300;

pub enum Reply {
    /// The batch is not to be sent again: how many events the receiver rejected, and its reason or
    /// its warning.
    Final(usize, String),
    TooLarge,
    /// The batch is to be sent again: the wait that the receiver asked for, and its reason.
    Later(Option<Duration>, String),
}

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    /// The client would send the endpoint's user and password still percent-encoded.
    authorization: Option<String>,
}

impl Client {
    pub fn new(endpoint: String) -> Self {
        // The config names the receiver, so neither a variable nor a reply may name another.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let config = config.http_status_as_error(false).timeout_global(Some(TIMEOUT));
        let uri = endpoint.parse::<ureq::http::Uri>().ok();
        let login = uri.as_ref().and_then(|uri| uri.authority()?.as_str().rsplit_once('@'));
        let authorization = login.map(|(user, _)| {
            let colon = if user.contains(':') { "" } else { ":" };
            let pair: Vec<_> = percent_decode_str(user).chain(colon.bytes()).collect();
            format!("Basic {}", STANDARD.encode(pair))
        });
        Self { agent: config.build().into(), endpoint, authorization }
    }

    /// The endpoint, for messages.
    pub fn name(&self) -> String {
        mask(&self.endpoint)
    }

    pub fn post(&self, records: Vec<LogRecord>) -> Reply {
        let count = records.len();
        let mut request = self.agent.post(&self.endpoint).content_type("application/x-protobuf");
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let mut reply = match request.send(&body(records)[..]) {
            Ok(reply) => reply,
            Err(error) => return Reply::Later(None, mask(&error.to_string())),
        };
        let status = reply.status();
        let bytes = reply.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec().ok();
        let refusal = || format!("{status}: {}", reason(bytes.as_deref().unwrap_or_default()));
        match status.as_u16() {
            200..300 => match bytes.as_deref().map(ExportLogsServiceResponse::decode) {
                Some(Ok(answer)) => {
                    let partial = answer.partial_success.unwrap_or_default();
                    let rejected = partial.rejected_log_records.clamp(0, count as i64) as usize;
                    Reply::Final(rejected, cut(&partial.error_message, MAX_REASON_CHARS))
                }
                _ => Reply::Final(count, format!("it is not OTLP: {}", refusal())),
            },
            413 => Reply::TooLarge,
            // OTLP lets a client send again only after these statuses.
            429 | 502..=504 => {
                let asked = reply.headers().get("retry-after").and_then(|it| it.to_str().ok());
                Reply::Later(asked.and_then(wait), refusal())
            }
            _ => Reply::Final(count, refusal()),
        }
    }
}

fn body(log_records: Vec<LogRecord>) -> Vec<u8> {
    let about = json!({
        "service.name": "hsatrace",
        "service.version": crate::VERSION,
        "host.name": crate::host::host_name(),
    });
    let logs = ResourceLogs {
        resource: Some(Resource { attributes: attributes(about), ..Default::default() }),
        scope_logs: vec![ScopeLogs { log_records, ..Default::default() }],
        ..Default::default()
    };
    ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec()
}

/// `Retry-After` is in seconds, or a date.
fn wait(text: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    text.parse().map(Duration::from_secs).or(httpdate::parse_http_date(text).map(until)).ok()
}

/// `google.rpc.Status`, which is the body of a receiver's error. A proxy's is text.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

fn reason(body: &[u8]) -> String {
    let message =
        Status::decode(body).ok().map(|status| status.message).filter(|it| !it.is_empty());
    let text = message.unwrap_or_else(|| String::from_utf8_lossy(body).into_owned());
    cut(&mask(text.trim()), MAX_REASON_CHARS)
}
