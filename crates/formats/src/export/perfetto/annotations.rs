//! What a slice carries, under rocprofv3's names where it has one for the thing.

use hsatrace_trace::{Domain, Record, Timing, Value};

use super::proto::Packets;
use crate::export::{
    slice::{Slice, Work, doubt, packet},
    subjects::{Subject, Trace},
};

fn category(record: &Record) -> &'static str {
    match record {
        Record::Call(call) => match call.function.domain {
            Domain::Hip | Domain::Cuda => "hip_api",
            Domain::Rccl => "rccl_api",
            Domain::Kfd => "kfd_api",
            _ => "hsa_api",
        },
        Record::Marker(_) => "marker_api",
        Record::Dispatch(_) => "kernel_dispatch",
        Record::Barrier(_) => "barrier",
        Record::Copy(_) => "memory_copy",
        Record::Loss(_) => "loss",
        Record::Coverage(_) => "coverage",
        Record::Exit(_) => "exit",
        _ => "gpu_event",
    }
}

pub(super) fn describe(out: &mut Packets<'_>, slice: &Slice, subject: &Subject, trace: &Trace) {
    let Slice { record, span } = slice;
    let work = Work::of(record);
    out.name(category(record), &slice.name(), work.is_some() || matches!(record, Record::Call(_)));
    let agent = |out: &mut Packets<'_>, name, gpu_id| {
        if let Some(node) = trace.node(gpu_id) {
            out.text(name, &["Agent-", itoa::Buffer::new().format(node)].concat());
        }
    };
    if let Some(work) = work {
        out.text("timing", work.timing_word());
        out.number("corr_id", work.correlation);
        out.number("submit_ns", work.submit_ns);
        out.number("begin_ns", Some(span.start_ns));
        out.number("end_ns", span.end_ns);
        out.number("delta_ns", Some(span.length_ns()));
        if work.timing == Timing::Bounded {
            out.text("drawn_as", "estimate");
        }
        if work.timing != Timing::Measured {
            out.number("earliest_start_ns", work.start_ns);
            out.number("latest_end_ns", work.end_ns);
        }
    } else if let Some(state) = doubt(record) {
        out.text("state", state);
    }
    if let Some(packet) = packet(record) {
        agent(out, "agent", packet.gpu_id);
        out.number("tid", packet.tid);
        out.number("queue", Some(packet.queue));
        out.number("index", Some(packet.index));
        out.number("stream_ID", subject.stream_id(packet.stream));
    }
    match record {
        Record::Call(call) => {
            out.number("corr_id", Some(call.correlation));
            out.number("ancestor_id", call.parent);
            out.argument("result", &call.result.map_or(Value::Unknown, Value::Signed));
            for (name, value) in call.function.params.iter().zip(&call.args) {
                out.argument(name, value);
            }
        }
        Record::Dispatch(dispatch) => {
            let items =
                |sizes: [u32; 3]| sizes.iter().fold(1u64, |n, &m| n.saturating_mul(m.into()));
            out.number("grid_size", dispatch.grid.map(items));
            out.number("workgroup_size", dispatch.workgroup.map(items));
            out.number("LDS_Block_Size", dispatch.lds_bytes);
            out.number("Scratch_Size", dispatch.scratch_bytes);
            if let Some(kernel) = &dispatch.kernel {
                out.number("kernel_id", Some(kernel.kernel_id));
                out.number("VGPR_Count", kernel.vgprs);
                out.number("Accum_VGPR_Count", kernel.accum_vgprs);
                out.number("SGPR_Count", kernel.sgprs);
            }
        }
        Record::Copy(copy) => {
            agent(out, "src_agent", copy.src_gpu_id);
            agent(out, "dst_agent", copy.dst_gpu_id);
            out.number("tid", copy.tid);
            out.number("copy_bytes", copy.bytes);
            out.number("stream_ID", subject.stream_id(copy.stream));
        }
        Record::Marker(_) | Record::Barrier(_) => {}
        _ => {
            for (name, value) in slice.fields() {
                let value = match value {
                    serde_json::Value::Null => Value::Unknown,
                    serde_json::Value::String(text) => Value::Text(text.into()),
                    _ if let Some(number) = value.as_u64() => Value::Unsigned(number),
                    _ => Value::Text(value.to_string().into()),
                };
                out.argument(&name, &value);
            }
        }
    }
}
