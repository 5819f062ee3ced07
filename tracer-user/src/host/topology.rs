//! The CPUs and GPUs of KFD's topology.

use std::{collections::BTreeMap, io::ErrorKind, path::Path};

use anyhow::{Context, Result};
use hsatrace_trace::{Agent, AgentType};

use super::{
    product,
    root::Root,
    timeout::{Source, read_with_timeout},
};

/// The directory of the nodes, under a root.
pub const NODES: &str = "sys/class/kfd/kfd/topology/nodes";

/// The agents that can be seen under `root`, by node number. None if there is no KFD.
pub fn agents(root: &Path) -> Result<Vec<Agent>> {
    let cannot_read = |path: &str| format!("cannot read {}", root.join(path).display());
    let files = Root::open(root).with_context(|| cannot_read(""))?;
    let names = match files.list(NODES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        names => names.with_context(|| cannot_read(NODES))?,
    };
    let mut nodes: Vec<u32> = names.iter().filter_map(|name| name.parse().ok()).collect();
    nodes.sort_unstable();
    let mut agents = Vec::new();
    for &node in &nodes {
        let path = format!("{NODES}/{node}/properties");
        match files.text(&path) {
            // The device cgroup keeps this GPU from us, or it has just been removed.
            Err(e) if matches!(e.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {}
            text => {
                let properties = parse_properties(&text.with_context(|| cannot_read(&path))?);
                agents.push(describe(&files, node, properties));
            }
        }
    }
    // Numbers that skip a hidden GPU would be those of other GPUs on the host.
    if agents.len() == nodes.len() {
        number(&mut agents);
    }
    Ok(agents)
}

/// amd-smi numbers GPUs in the order of their PCI addresses, which is not that of the nodes.
fn number(agents: &mut [Agent]) {
    let mut gpus: Vec<_> = agents.iter_mut().filter(|it| it.agent_type == AgentType::Gpu).collect();
    if gpus.iter().all(|gpu| gpu.pci.is_some()) {
        gpus.sort_by_key(|gpu| ["domain", "location_id"].map(|it| gpu.properties.get(it).copied()));
        (0..).zip(gpus).for_each(|(index, gpu)| gpu.gpu_index = Some(index));
    }
}

/// amd-smi's number for each `gpu_id`, by our own sysfs or else by that of a process.
pub fn indexes(pid: u32) -> BTreeMap<u32, u32> {
    let root = super::usage::sysfs_root(pid);
    let read = move || agents(&root);
    let agents = read_with_timeout(Source::Process(pid), read).ok().and_then(Result::ok);
    agents.into_iter().flatten().filter_map(|gpu| gpu.gpu_id.zip(gpu.gpu_index)).collect()
}

/// It changes whenever a node comes or goes.
pub fn generation(root: &Path) -> Option<u64> {
    Root::open(root).ok()?.value("sys/class/kfd/kfd/topology/generation_id")
}

/// Whether a GPU can be split into several, as MI300 can.
pub fn can_be_partitioned(root: &Path, gpu: &Agent) -> bool {
    Root::open(root).is_ok_and(|files| {
        device_dirs(gpu).any(|dir| files.find(format!("{dir}/current_compute_partition")).is_ok())
    })
}

/// The sysfs directories that may hold a GPU's PCI files. The render node of a partition other
/// than the first belongs to a platform device, which has none.
pub fn device_dirs(agent: &Agent) -> impl Iterator<Item = String> {
    let render = agent.render_minor.map(|minor| format!("sys/class/drm/renderD{minor}/device"));
    let slot = agent.pci.as_ref().and_then(|pci| pci.rsplit_once('.'));
    render.into_iter().chain(slot.map(|(slot, _)| format!("sys/bus/pci/devices/{slot}.0")))
}

fn parse_properties(text: &str) -> BTreeMap<String, u64> {
    let property = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.trim().parse().ok()?))
    };
    text.lines().filter_map(property).collect()
}

fn describe(files: &Root, node: u32, properties: BTreeMap<String, u64>) -> Agent {
    // The driver writes 0 for what it does not know.
    let known = |name: &str| properties.get(name).copied().filter(|&value| value != 0);
    let small = |name: &str| known(name).and_then(|value| u32::try_from(value).ok());
    if known("simd_count").is_none() {
        let (product, compute_units) = (cpu_model(files), small("cpu_cores_count"));
        let cpu = Agent { node, agent_type: AgentType::Cpu, ..Default::default() };
        return Agent { product, compute_units, properties, ..cpu };
    }
    let dir = format!("{NODES}/{node}");
    let bank = files.text(&format!("{dir}/mem_banks/0/properties")).unwrap_or_default();
    let has_log = files.find(format!("{dir}/dispatch_log_stream_format")).is_ok();
    let timing = ["completion-signal", "sampled", "bounded"].into_iter();
    let mut agent = Agent {
        node,
        agent_type: AgentType::Gpu,
        gpu_id: files.value(&format!("{dir}/gpu_id")).filter(|&id| id != 0),
        name: known("gfx_target_version").map(target_name),
        uuid: known("unique_id").map(|id| format!("GPU-{id:016x}")),
        pci: known("location_id").map(|at| pci_address(known("domain").unwrap_or(0), at)),
        compute_units: small("simd_count").zip(small("simd_per_cu")).map(|(all, each)| all / each),
        vram_bytes: parse_properties(&bank).remove("size_in_bytes").or(known("local_mem_size")),
        render_minor: small("drm_render_minor"),
        timing: timing.chain(has_log.then_some("dispatch-log")).map(String::from).collect(),
        ..Default::default()
    };
    let revision = device_dirs(&agent).find_map(|dir| {
        let text = files.text(&format!("{dir}/revision")).ok()?;
        u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
    });
    agent.product = known("device_id").and_then(|id| product::name(id, revision));
    Agent { properties, ..agent }
}

/// 90010 is `gfx90a`, and 110001 is `gfx1101`.
fn target_name(version: u64) -> String {
    format!("gfx{}{}{:x}", version / 10_000 % 100, version / 100 % 100, version % 100)
}

/// The driver puts a partition's number in the place of the function.
fn pci_address(domain: u64, location: u64) -> String {
    let (bus, device, function) = (location >> 8 & 0xff, location >> 3 & 0x1f, location & 7);
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function}")
}

fn cpu_model(files: &Root) -> Option<String> {
    let text = files.text("proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs, process::Command};

    use hsatrace_trace::testing::{cases, shared_data};

    use super::*;
    use crate::host::scratch::tree;

    #[test]
    fn a_machine_without_kfd_has_no_agents() {
        assert_eq!(agents(tree(&[]).path()).unwrap(), []);
    }

    #[test]
    fn what_sysfs_lacks_is_unknown() {
        let root = tree(&[
            (&format!("{NODES}/10/properties"), "simd_count 8\nsimd_per_cu 0\nunique_id 0\nx y\n"),
            (&format!("{NODES}/10/dispatch_log_stream_format"), ""),
            (&format!("{NODES}/9/properties"), "cpu_cores_count 4\n"),
            (&format!("{NODES}/11/gpu_id"), "7\n"),
            ("proc/cpuinfo", "processor\t: 0\nmodel name\t: EPYC 9654\n"),
        ]);
        let [cpu, gpu] = &agents(root.path()).unwrap()[..] else { panic!() };
        assert_eq!((cpu.node, cpu.product.as_deref()), (9, Some("EPYC 9654")));
        let timing = ["completion-signal", "sampled", "bounded", "dispatch-log"].map(String::from);
        let properties = parse_properties("simd_count 8\nsimd_per_cu 0\nunique_id 0");
        assert_eq!(*gpu, Agent { node: 10, timing: timing.into(), properties, ..Agent::default() });
    }

    #[test]
    fn gpus_are_numbered_by_pci_address_unless_one_is_hidden() {
        let places = [(1, 0x100), (0, 0x8001), (0, 0x8000), (0, 0xa00)];
        let file = |(node, (domain, at))| {
            let text = format!("simd_count 8\ndomain {domain}\nlocation_id {at}");
            (format!("{NODES}/{node}/properties"), text)
        };
        let files: Vec<_> = (1..).zip(places).map(file).collect();
        let root = tree(&Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text))));
        let indexes = || Vec::from_iter(agents(root.path()).unwrap().iter().map(|it| it.gpu_index));
        assert_eq!(indexes(), [3, 2, 1, 0].map(Some));
        fs::remove_file(root.path().join(&files[3].0)).unwrap();
        assert_eq!(indexes(), [None; 3]);
    }

    #[test]
    fn property_every_node_is_an_agent_and_junk_spoils_only_its_own_line() {
        let names = "simd_count simd_per_cu cpu_cores_count gfx_target_version unique_id domain \
                     location_id local_mem_size drm_render_minor device_id";
        let junk =
            ["", " ", "simd_count", "domain -1", "domain 18446744073709551616", "é\0 \u{1b}"];
        for seed in cases(100) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut files, mut nodes) = (Vec::new(), BTreeMap::new());
            for node in BTreeSet::from_iter((0..3).map(|_| rng.u32(..) >> rng.u32(..32))) {
                let (mut text, mut properties) = (String::new(), BTreeMap::new());
                for name in names.split(' ') {
                    let any = rng.u64(..) >> rng.u32(..64);
                    if let Some(value) = rng.choice([None, Some(0), Some(!0), Some(any)]).unwrap() {
                        text += &format!("{name} {value}\n{}\n", rng.choice(junk).unwrap());
                        properties.insert(name.to_owned(), value);
                    }
                }
                for file in ["gpu_id", "mem_banks/0/properties", "../junk/properties"] {
                    files
                        .push((format!("{NODES}/{node}/{file}"), rng.choice(junk).unwrap().into()));
                }
                files.push((format!("{NODES}/{node}/properties"), text));
                nodes.insert(node, properties);
            }
            let files: Vec<_> = files.iter().map(|(path, text)| (&**path, &**text)).collect();
            let agents = agents(tree(&files).path()).unwrap();
            let found = agents.iter().map(|agent| (&agent.node, &agent.properties));
            assert!(found.eq(&nodes), "seed {seed}");
            for agent in agents {
                let has_simds = agent.properties.get("simd_count").is_some_and(|&count| count > 0);
                assert_eq!(agent.agent_type == AgentType::Gpu, has_simds, "seed {seed}");
                assert!(agent.gpu_id.is_none() && agent.vram_bytes != Some(0), "seed {seed}");
            }
        }
    }

    fn real_gpus(name: &str, cpus: usize, cores: u32) -> Vec<Agent> {
        let root = tree(&[]);
        let topology = root.path().join("sys/class/kfd/kfd/topology");
        fs::create_dir_all(&topology).unwrap();
        let mut tar = Command::new("tar");
        tar.arg("-xf").arg(shared_data("topologies.tar.zst")).arg("--strip-components=2");
        tar.arg(format!("topologies/{name}")).current_dir(topology);
        assert!(tar.status().unwrap().success());
        let mut agents = agents(root.path()).unwrap();
        assert!(agents.iter().zip(0..).all(|(agent, node)| agent.node == node));
        for cpu in agents.drain(..cpus) {
            assert_eq!((cpu.agent_type, cpu.compute_units), (AgentType::Cpu, Some(cores)));
            assert_eq!((cpu.gpu_id, cpu.render_minor), (None, None));
        }
        agents
    }

    #[test]
    #[ignore = "reads ../shared/data"]
    fn shared_data_topologies_give_the_right_agents() {
        for (tree, cpus, cores, gpus, name, product, units) in [
            ("mi308x-cpx", 2, 112, 32, Some("gfx942"), Some("AMD Instinct MI308X"), 20),
            ("mi300x-cpx", 2, 96, 63, Some("gfx942"), Some("AMD Instinct MI300X"), 38),
            ("mi210-8gpu", 2, 64, 8, Some("gfx90a"), Some("AMD Instinct MI210"), 104),
            ("vega10-2gpu", 1, 20, 2, None, None, 64),
        ] {
            let agents = real_gpus(tree, cpus, cores);
            assert_eq!(agents.len(), gpus, "{tree}");
            for (gpu, i) in agents.iter().zip(0..) {
                assert_eq!((gpu.name.as_deref(), gpu.product.as_deref()), (name, product));
                assert_eq!((gpu.agent_type, gpu.compute_units), (AgentType::Gpu, Some(units)));
                let minor = if tree == "mi308x-cpx" { i / 4 * 8 + i % 4 } else { i };
                assert_eq!(gpu.render_minor, Some(128 + minor));
            }
        }
    }

    #[test]
    #[ignore = "reads ../shared/data"]
    fn shared_data_partitions_have_their_own_ids_and_share_a_uuid() {
        let gpus = real_gpus("mi308x-cpx", 2, 112);
        assert_eq!(gpus.iter().map(|gpu| gpu.gpu_id).collect::<BTreeSet<_>>().len(), 32);
        for (node, gpu_id, pci, uuid, vram_bytes) in [
            (2, 24248, "0000:0a:00.0", "GPU-084cafeae17e7696", 51539607552),
            (5, 2236, "0000:0a:00.3", "GPU-084cafeae17e7696", 51522830336),
            (6, 22879, "0000:80:00.0", "GPU-a3cf578fd2faa689", 51539607552),
            (33, 15601, "0001:c9:00.3", "GPU-5b460cb8a78b1fd3", 51522830336),
        ] {
            let gpu = &gpus[node - 2];
            assert_eq!((gpu.gpu_id, gpu.vram_bytes), (Some(gpu_id), Some(vram_bytes)));
            assert_eq!((gpu.pci.as_deref(), gpu.uuid.as_deref()), (Some(pci), Some(uuid)));
        }
    }
}
