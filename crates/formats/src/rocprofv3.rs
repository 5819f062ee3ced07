//! The words that rocprofv3's three formats share, in both directions.

use std::hash::{DefaultHasher, Hash, Hasher};

use hsatrace_trace::{Agent, AgentType, Direction, Domain};
use serde_json::{Map, Value};

/// A copy's operations, by their number. The first is for a direction that is not known.
pub(crate) const COPY_OPERATIONS: [(&str, Option<Direction>); 5] = [
    ("MEMORY_COPY_NONE", None),
    ("MEMORY_COPY_HOST_TO_HOST", Some(Direction::HostToHost)),
    ("MEMORY_COPY_HOST_TO_DEVICE", Some(Direction::HostToDevice)),
    ("MEMORY_COPY_DEVICE_TO_HOST", Some(Direction::DeviceToHost)),
    ("MEMORY_COPY_DEVICE_TO_DEVICE", Some(Direction::DeviceToDevice)),
];

/// The direction of an operation, which early releases name without `MEMORY_COPY_`.
pub(crate) fn direction(operation: &str) -> Option<Direction> {
    let words = operation.trim_start_matches("MEMORY_COPY_");
    COPY_OPERATIONS.iter().find(|(name, _)| name.strip_prefix("MEMORY_COPY_") == Some(words))?.1
}

/// The interface of a category such as `HSA_CORE_API`.
pub(crate) fn domain(category: &str) -> Option<Domain> {
    match category.split('_').next()? {
        "HSA" => Some(Domain::Hsa),
        "HIP" => Some(Domain::Hip),
        "RCCL" => Some(Domain::Rccl),
        _ => (category == "KFD_IOCTL_API").then_some(Domain::Kfd),
    }
}

/// Reads an agent from the fields of rocprofv3's JSON, which are its CSV's columns in lower case.
pub(crate) fn agent(fields: &Map<String, Value>) -> Option<Agent> {
    let number = |name: &str| fields.get(name)?.as_u64();
    let small = |name: &str| u32::try_from(number(name)?).ok();
    let text = |name: &str| Some(fields.get(name)?.as_str()?.to_owned()).filter(|t| !t.is_empty());
    let node = small("node_id")?;
    let is_gpu = number("type") == Some(2) || text("agent_type").as_deref() == Some("GPU");
    let uuid_byte = |n| fields.get("uuid")?["bytes"][format!("value{n}")].as_u64();
    let uuid = (0..8).rev().try_fold(0, |id: u64, n| Some(id << 8 | uuid_byte(n)? & 0xff));
    let pci = number("domain").zip(number("location_id").filter(|&place| place != 0));
    let vram = || fields.get("mem_banks")?[0]["size_in_bytes"].as_u64();
    let is_property = |name: &&String| !["size", "type"].contains(&name.as_str());
    let properties = fields.keys().filter(is_property);
    Some(Agent {
        node,
        agent_type: if is_gpu { AgentType::Gpu } else { AgentType::Cpu },
        gpu_id: is_gpu.then(|| small("gpu_id").filter(|&id| id != 0).unwrap_or(node)),
        name: text("name"),
        product: text("product_name"),
        uuid: uuid.filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}")),
        pci: pci.map(|(domain, place)| {
            format!("{domain:04x}:{:02x}:{:02x}.{}", place >> 8, place >> 3 & 31, place & 7)
        }),
        compute_units: small(if is_gpu { "cu_count" } else { "cpu_cores_count" })
            .filter(|&count| count != 0),
        vram_bytes: vram().filter(|_| is_gpu),
        render_minor: small("drm_render_minor").filter(|&minor| minor != 0),
        properties: properties.filter_map(|name| Some((name.clone(), number(name)?))).collect(),
        ..Agent::default()
    })
}

/// A UUID that depends only on `identity`, so that the same input always gives the same output.
pub(crate) fn uuid_of(identity: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    let [high, low] = [(); 2].map(|()| {
        identity.hash(&mut hasher);
        hasher.finish()
    });
    let hex = format!("{high:016x}{low:016x}");
    format!("{}-{}-7{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

/// Whether a spreadsheet would run this text. In a CSV, such text gets an apostrophe in front.
pub(crate) fn is_formula(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

/// The number of a direction in [`COPY_OPERATIONS`].
pub(crate) fn copy_operation(direction: Option<Direction>) -> usize {
    COPY_OPERATIONS.iter().position(|(_, known)| *known == direction).unwrap_or(0)
}
