//! Parquet: the records as they are, a table for each kind, partitioned as Hive does it.

mod columns;
mod extent;

use std::{
    collections::hash_map::Entry,
    fs::{self, File},
    path::{Path, PathBuf},
};

pub use extent::wider_parquet;
use hsatrace_trace::{Address, Kernel, Owner, Packet, Record, Session, Value};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{
    Request,
    caveats::{Caveats, NO_EVENTS},
    line::Line,
    slice::Placer,
};
use crate::{
    error::Result,
    table::{Row, Table},
};

/// Writes `KIND/host=HOST/session=ID/part-N.parquet`.
pub fn parquet(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (mut caveats, mut any_event) = (Caveats::default(), false);
    // Copies of a trace share a session.
    let mut parts = FxHashMap::<PathBuf, u32>::default();
    let mut line = Line::default();
    for records in request.inputs {
        let (mut placer, mut origin_ns) = (Placer::default(), 0);
        let (mut partition, mut part) = (partition_of(&Session::default()), None);
        let mut tables = FxHashMap::default();
        for record in records? {
            let record = record?;
            if let Record::Session(session) = &record {
                (origin_ns, placer.now_ns) = (session.start_ns, session.start_ns);
                partition = partition_of(session);
            }
            if let Some(span) = placer.place(&record) {
                if !super::in_window(request.window, origin_ns, &record, span) {
                    continue;
                }
                any_event = true;
            }
            if matches!(record, Record::Loss(_) | Record::Coverage(_)) {
                caveats.note(&record);
            }
            let Some((kind, columns)) = columns::table_of(&record) else { continue };
            let table = match tables.entry(kind) {
                Entry::Occupied(table) => table.into_mut(),
                Entry::Vacant(vacancy) => {
                    let next =
                        || *parts.entry(partition.clone()).and_modify(|n| *n += 1).or_insert(0);
                    let name = format!("part-{}.parquet", part.get_or_insert_with(next));
                    let home = directory.join(kind).join(&partition);
                    fs::create_dir_all(&home)?;
                    vacancy.insert(Table::new(File::create_new(home.join(name))?, columns)?)
                }
            };
            add(table, &record, &mut line)?;
        }
        tables.into_values().try_for_each(Table::finish)?;
    }
    Ok(caveats.sentences().into_iter().chain((!any_event).then(|| NO_EVENTS.into())).collect())
}

fn partition_of(session: &Session) -> PathBuf {
    let value = |text: &str| match text {
        "" => "__HIVE_DEFAULT_PARTITION__".to_owned(),
        _ => super::plain_name(text, "-."),
    };
    let host = value(session.host.as_deref().unwrap_or_default());
    format!("host={host}/session={}", value(&session.id)).into()
}

/// The frequent kinds are taken apart by hand, which is several times faster than through JSON.
fn add(table: &mut Table<File>, record: &Record, line: &mut Line) -> Result<()> {
    match record {
        Record::Call(call) => table.push(|row| {
            let row = row.owner(call.owner).integer(Some(call.tid));
            row.word(Some(call.function.domain)).text(Some(&call.function.name));
            row.integer(Some(call.start_ns)).integer(call.end_ns).word(Some(call.state));
            row.integer(Some(call.correlation)).integer(call.parent).signed(call.result);
            line.0.clear();
            row.text(Some(&line.arguments(call).0)).integer(call.stack);
        }),
        Record::Dispatch(dispatch) => table.push(|row| {
            let kernel = dispatch.kernel.as_deref();
            row.packet(&dispatch.packet, line).integer(kernel.map(|kernel| kernel.kernel_id));
            row.text(kernel.and_then(Kernel::real_symbol))
                .text(kernel.map(|kernel| &kernel.kernel));
            row.sizes(dispatch.grid).sizes(dispatch.workgroup);
            row.integer(dispatch.lds_bytes).integer(dispatch.scratch_bytes);
        }),
        Record::Barrier(barrier) => table.push(|row| {
            row.packet(&barrier.packet, line)
                .texts(barrier.waits_on.iter().map(Address::to_string));
        }),
        Record::QueueSample(sample) => table.push(|row| {
            row.owner(sample.owner).integer(Some(sample.queue));
            row.integer(Some(sample.start_ns)).integer(Some(sample.end_ns));
            row.integer(Some(sample.samples)).integer(sample.index).integer(Some(sample.pending));
        }),
        Record::Copy(copy) => table.push(|row| {
            row.owner(copy.owner).integer(copy.tid).integer(copy.correlation);
            row.address(copy.stream, line).integer(copy.bytes).word(copy.direction);
            row.integer(copy.src_gpu_id).integer(copy.dst_gpu_id).integer(copy.submit_ns);
            row.integer(copy.start_ns).integer(copy.end_ns).word(Some(copy.timing));
        }),
        Record::Memory(memory) => table.push(|row| {
            row.owner(memory.owner).integer(memory.tid).integer(memory.correlation);
            row.word(memory.domain).integer(Some(memory.time_ns)).word(Some(memory.op));
            row.word(memory.space).address(memory.address, line);
            row.integer(memory.bytes).integer(memory.gpu_id);
        }),
        Record::Marker(marker) => table.push(|row| {
            row.owner(marker.owner).integer(Some(marker.tid)).integer(Some(marker.marker));
            row.word(Some(marker.marker_type)).text(marker.text.as_deref());
            row.integer(marker.start_ns).integer(marker.end_ns).word(Some(marker.state));
        }),
        _ => table.push_object(&serde_json::to_value(record).unwrap_or_default()),
    }
}

impl Row<'_> {
    fn owner(&mut self, owner: Owner) -> &mut Self {
        self.integer(Some(owner.pid)).integer(Some(owner.process))
    }

    /// An enumerator, as its JSON without the quotes.
    fn word(&mut self, word: Option<impl Serialize>) -> &mut Self {
        let mut json = [0; 32];
        let mut rest = &mut json[..];
        let known = word.is_some_and(|word| serde_json::to_writer(&mut rest, &word).is_ok());
        let unused = rest.len();
        self.text(known.then(|| &json[1..json.len() - unused - 1]))
    }

    fn address(&mut self, address: Option<Address>, line: &mut Line) -> &mut Self {
        line.0.clear();
        self.text(address.map(|address| &line.argument(&Value::Address(address)).0))
    }

    fn packet(&mut self, packet: &Packet, line: &mut Line) -> &mut Self {
        self.owner(packet.owner).integer(packet.tid).integer(packet.gpu_id);
        self.integer(Some(packet.queue)).integer(Some(packet.index)).address(packet.stream, line);
        self.integer(packet.correlation).word(Some(packet.source)).flag(packet.recovered);
        self.integer(packet.submit_ns).integer(packet.start_ns).integer(packet.end_ns);
        self.word(Some(packet.timing)).word(packet.bound_by)
    }
}
