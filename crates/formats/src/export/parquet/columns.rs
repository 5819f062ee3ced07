//! The Parquet table of each kind of record. Its columns are the fields that `dump` prints.

use hsatrace_trace::Record;

use crate::table::Type;

pub(super) type Columns = &'static [(&'static str, Type)];

/// Columns by name. Each is an integer unless another type follows it.
macro_rules! columns {
    (@type) => { Type::Integer };
    (@type $type:ident) => { Type::$type };
    ($($name:ident $(: $type:ident)?)*) => { &[$((stringify!($name), columns!(@type $($type)?))),*] };
}

/// The name and the columns of a record's table.
pub(super) fn table_of(record: &Record) -> Option<(&'static str, Columns)> {
    Some(match record {
        Record::Session(_) => (
            "session",
            columns!(format_version tool_version:Text id:Text host:Text boot_id:Text
                options:Text start_ns start_time:Text attached_ns notices:Texts),
        ),
        Record::End(_) => ("end", columns!(time_ns reason:Text)),
        Record::Clock(_) => ("clock", columns!(time_ns time:Text)),
        Record::Agent(_) => (
            "agent",
            columns!(node type:Text gpu_id gpu_index name:Text product:Text uuid:Text pci:Text
                compute_units vram_bytes render_minor timing:Texts properties:Text),
        ),
        Record::Process(_) => (
            "process",
            columns!(pid process ppid ns_pid uid exe:Text command:Texts start_ns cgroup:Text
                container:Text pod:Text namespace:Text job:Text rank world_size
                libraries:Text label:Text pod_uid:Text pod_verified:Flag job_verified:Flag
                job_sluid:Text job_step:Text job_array:Text job_het:Text),
        ),
        Record::Thread(_) => ("thread", columns!(pid process tid name:Text)),
        Record::ThreadSample(_) => {
            ("thread_sample", columns!(pid process tid start_ns end_ns running_ns runnable_ns))
        }
        Record::LaunchSample(_) => (
            "launch_sample",
            columns!(pid process tid time_ns queue index packets stack weight:Real),
        ),
        Record::IdleSample(_) => (
            "idle_sample",
            columns!(pid process tid gpu_id start_ns end_ns idle_ns stack launches:Flag),
        ),
        Record::Exit(_) => ("exit", columns!(pid process time_ns reason:Text code signal)),
        Record::Queue(_) => ("queue", columns!(pid process queue gpu_id ring:Text size)),
        Record::CodeObject(_) => (
            "code_object",
            columns!(pid process code_object gpu_id uri:Text address:Text bytes hash:Text),
        ),
        Record::Kernel(_) => (
            "kernel",
            columns!(pid process kernel_id code_object symbol:Text kernel:Text lds_bytes
                scratch_bytes vgprs accum_vgprs sgprs),
        ),
        Record::Stack(_) => ("stack", columns!(pid process stack frames:Text cut:Flag)),
        Record::Verdict(_) => ("verdict", columns!(time_ns suspects:Integers text:Texts)),
        Record::ThreadGroup(_) => (
            "thread_group",
            columns!(time_ns pids:Integers tids:Integers title:Text frames:Text cut:Flag),
        ),
        Record::Name(_) => ("name", columns!(pid process what:Text handle:Text name:Text)),
        Record::Call(_) => (
            "call",
            columns!(pid process tid domain:Text name:Text start_ns end_ns state:Text
                correlation parent result args:Text stack),
        ),
        Record::Dispatch(_) => (
            "dispatch",
            columns!(pid process tid gpu_id queue index stream:Text correlation source:Text
                recovered:Flag submit_ns start_ns end_ns timing:Text bound_by:Text
                kernel_id symbol:Text kernel:Text grid:Integers workgroup:Integers
                lds_bytes scratch_bytes),
        ),
        Record::Barrier(_) => (
            "barrier",
            columns!(pid process tid gpu_id queue index stream:Text correlation source:Text
                recovered:Flag submit_ns start_ns end_ns timing:Text bound_by:Text
                waits_on:Texts),
        ),
        Record::QueueSample(_) => {
            ("queue_sample", columns!(pid process queue start_ns end_ns samples index pending))
        }
        Record::Copy(_) => (
            "copy",
            columns!(pid process tid correlation stream:Text bytes direction:Text src_gpu_id
                dst_gpu_id submit_ns start_ns end_ns timing:Text),
        ),
        Record::Memory(_) => (
            "memory",
            columns!(pid process tid correlation domain:Text time_ns op:Text space:Text
                address:Text bytes gpu_id),
        ),
        Record::Marker(_) => (
            "marker",
            columns!(pid process tid marker type:Text text:Text start_ns end_ns state:Text),
        ),
        Record::GpuEvent(_) => {
            ("gpu_event", columns!(pid process gpu_id time_ns event:Text details:Text))
        }
        Record::GpuSample(_) => (
            "gpu_sample",
            columns!(gpu_id time_ns busy_percent:Real vram_used_bytes power_watts:Real
                temperature_celsius:Real),
        ),
        Record::VramSample(_) => ("vram_sample", columns!(gpu_id time_ns bytes holders:Text)),
        Record::GpuFault(_) => {
            ("gpu_fault", columns!(pid process time_ns gpu_id address:Text access:Text))
        }
        Record::Death(_) => (
            "death",
            columns!(pid process time_ns signal oom_killed:Flag from_outside:Flag address:Text tid
                handler_ns frames:Text cut:Flag main_frames:Text queues:Text),
        ),
        Record::Incident(_) => (
            "incident",
            columns!(pid process time_ns time:Text cause:Text gpu_id user:Text text:Text
                kernel:Text line:Text),
        ),
        Record::Coverage(_) => {
            ("coverage", columns!(pid process time_ns what:Text covered:Flag cause:Text))
        }
        Record::Loss(_) => {
            ("loss", columns!(pid process queue start_ns end_ns what:Text count cause:Text))
        }
        _ => return None,
    })
}
