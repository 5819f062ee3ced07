//! An event as a log record.

use std::time::SystemTime;

use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, SeverityNumber},
};
use serde_json::{Value, json};

/// An event lists only the most launched kernels, since receivers limit a request's size.
const MAX_KERNELS: usize = 20;

/// The event `hsatrace.NAME`, with the fields of `about` as attributes. `time` is in RFC 3339.
pub fn record(name: &str, time: Option<&str>, mut about: Value) -> LogRecord {
    // A list, since a receiver may make a field of each key of a map.
    if let Some(Value::Object(kernels)) = about.get("kernels") {
        let mut all: Vec<_> = kernels.iter().collect();
        all.sort_by_key(|(_, count)| std::cmp::Reverse(count.as_u64()));
        let most = all.into_iter().take(MAX_KERNELS);
        about["kernels"] =
            most.map(|(name, count)| json!({"name": name, "count": count})).collect();
        about["code_objects"] = Value::Null;
    }
    if let (Some([only]), None) =
        (about["gpu_ids"].as_array().map(Vec::as_slice), about["gpu_id"].as_u64())
    {
        about["gpu_id"] = only.clone();
    }
    let unix_ns = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
    };
    let is_routine = name.starts_with("process.");
    LogRecord {
        time_unix_nano: time.and_then(|it| humantime::parse_rfc3339(it).ok()).map_or(0, unix_ns),
        observed_time_unix_nano: unix_ns(SystemTime::now()),
        severity_number: if is_routine { SeverityNumber::Info } else { SeverityNumber::Warn }
            .into(),
        event_name: format!("hsatrace.{name}"),
        body: any_value(name.into()),
        attributes: attributes(about),
        ..LogRecord::default()
    }
}

pub fn attributes(object: Value) -> Vec<KeyValue> {
    let Value::Object(fields) = object else { return Vec::new() };
    let pair =
        |(key, value)| Some(KeyValue { key, value: Some(any_value(value)?), ..Default::default() });
    fields.into_iter().filter_map(pair).collect()
}

fn any_value(value: Value) -> Option<AnyValue> {
    use any_value::Value::*;
    let value = match value {
        Value::Null => return None,
        Value::Bool(flag) => BoolValue(flag),
        Value::Number(number) => {
            number.as_i64().map(IntValue).or(number.as_f64().map(DoubleValue))?
        }
        Value::String(text) => StringValue(text),
        Value::Array(items) => ArrayValue(self::ArrayValue {
            values: items.into_iter().filter_map(any_value).collect(),
        }),
        object => KvlistValue(KeyValueList { values: attributes(object) }),
    };
    Some(AnyValue { value: Some(value) })
}
