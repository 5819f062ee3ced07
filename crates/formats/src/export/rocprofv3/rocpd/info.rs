//! The rows that events refer to.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Run, UNKNOWN_AGENT, events::Referred};
use crate::{
    error::Result,
    export::rocprofv3::{MARKER, agents, kernel_names},
};

pub(super) fn write(run: Run<'_>, guid: &str, referred: &Referred, notes: &[String]) -> Result<()> {
    let version = [("", "3.0.0"), ("_major", "3"), ("_minor", "0"), ("_patch", "0")];
    let mut rows = run.batch("metadata", "tag value");
    for (part, number) in version {
        rows.text(format!("schema_version{part}")).text(number).end_row()?;
    }
    let notes = notes.iter().map(|note| ("hsatrace_note", note.as_str()));
    for (tag, value) in [("uuid", run.suffix), ("guid", guid)].into_iter().chain(notes) {
        rows.text(tag).text(value).end_row()?;
    }
    rows.flush()?;

    let mut rows = run.batch("string", "id string");
    referred.strings.iter().try_for_each(|(text, &id)| rows.number(id).text(text).end_row())?;
    rows.flush()?;

    for (table, word, ids) in
        [("info_queue", "Queue", &referred.queues), ("info_stream", "Stream", &referred.streams)]
    {
        let mut rows = run.owned_batch(table, "id name");
        let name = |id| if id == 0 { format!("Default {word}") } else { format!("{word} {id}") };
        ids.iter().try_for_each(|&id| rows.number(id).text(name(id)).end_row())?;
        rows.flush()?;
    }
    process(run, referred)?;
    machine(run, referred)?;
    kernels(run, referred)
}

fn process(run: Run<'_>, referred: &Referred) -> Result<()> {
    let process = &run.subject.process;
    let job = [("RANK", process.rank), ("WORLD_SIZE", process.world_size)];
    let variable =
        |(name, value): (&str, Option<u32>)| Some((name.into(), json!(value?.to_string())));
    let environment = serde_json::Value::Object(job.into_iter().filter_map(variable).collect());
    let (start_ns, end_ns) = (run.trace.session.start_ns, run.trace.end_ns);
    let mut row =
        run.owned_batch("info_process", "id ppid init fini start end command environment");
    row.number(process.owner.pid).known(process.ppid);
    row.number(start_ns).number(end_ns).number(start_ns).number(end_ns);
    row.text(process.command.join(" ")).text(environment.to_string()).flush()?;

    let mut rows = run.owned_batch("info_thread", "id tid ppid name");
    for &tid in &referred.threads {
        let name = run.subject.thread_names.get(&tid);
        rows.number(tid).number(tid).known(process.ppid).known_text(name).end_row()?;
    }
    rows.flush()?;

    let mut rows = run.owned_batch("track", "id tid name_id");
    let name = referred.strings.get(MARKER.1).copied();
    referred
        .tracks
        .iter()
        .try_for_each(|&tid| rows.number(tid).number(tid).known(name).end_row())?;
    rows.flush()
}

fn machine(run: Run<'_>, referred: &Referred) -> Result<()> {
    let mut row = run.batch("info_node", "id=0 hash=0 system_name='Linux' machine_id hostname");
    row.text(run.trace.host()).known_text(run.trace.session.host.as_ref()).flush()?;

    let columns = "id absolute_index logical_index type type_index name product_name user_name \
                   extdata vendor_name='AMD' model_name=''";
    let mut rows = run.owned_batch("info_agent", columns);
    for agent in run.trace.agents.values() {
        rows.number(agent.node)
            .number(agent.node)
            .number(agent.node)
            .text(agents::type_name(agent));
        rows.number(agents::type_index(agent, run.trace) as u64).known_text(agent.name.as_ref());
        rows.known_text(agent.product.as_ref()).known_text(agent.product.as_ref());
        rows.text(json!(agents::fields(agent)).to_string()).end_row()?;
    }
    rows.flush()?;
    if referred.unknown_agent {
        run.owned_batch("info_agent", "id name='unknown'").number(UNKNOWN_AGENT).flush()?;
    }
    Ok(())
}

/// A kernel of no known code object is in an empty one, of id 0.
fn kernels(run: Run<'_>, referred: &Referred) -> Result<()> {
    let columns = "id code_object_id kernel_name display_name group_segment_size \
                   private_segment_size sgpr_count arch_vgpr_count accum_vgpr_count extdata";
    let mut symbols = run.owned_batch("info_kernel_symbol", columns);
    let columns = "id agent_id uri load_base load_delta load_size storage_type";
    let mut code_objects = run.owned_batch("info_code_object", columns);
    let mut written = BTreeSet::new();
    for (kernel, id) in referred.numbers.kernels.iter().zip(1u64..) {
        let code = kernel.code_object.and_then(|code| run.subject.code_objects.get(&code));
        let code_id = code.map_or(0, |code| u64::from(code.code_object) + 1);
        symbols
            .number(id)
            .number(code_id)
            .text(format!("{}.kd", kernel.symbol))
            .text(&kernel.kernel);
        symbols.known(kernel.lds_bytes).known(kernel.scratch_bytes).known(kernel.sgprs);
        symbols.known(kernel.vgprs).known(kernel.accum_vgprs);
        symbols.text(kernel_names(kernel).to_string()).end_row()?;
        if written.insert(code_id) {
            let code = code.cloned().unwrap_or_default();
            let base = code.address.map(|address| address.0);
            let storage = |uri: &String| if uri.starts_with("memory:") { "MEMORY" } else { "FILE" };
            code_objects.number(code_id).known(run.trace.node(code.gpu_id));
            code_objects.known_text(code.uri.as_ref()).known(base).known(base).known(code.bytes);
            code_objects.known_text(code.uri.as_ref().map(storage)).end_row()?;
        }
    }
    symbols.flush()?;
    code_objects.flush()
}
