//! A GPU's load, memory, power and temperature, from sysfs.

use std::path::Path;

use hsatrace_trace::{Agent, GpuSample};

use super::{clock::now_ns, root::Root, topology::device_dirs, usage};

/// Reads a GPU's gauges, unless it has none. Those of a partition are its whole card's.
///
/// On many kernels, to ask for its load or a sensor wakes a GPU, or keeps it awake. So only the
/// memory is read of a GPU that may sleep, and that no process uses.
pub fn sample(root: &Path, agent: &Agent) -> Option<GpuSample> {
    let (gpu_id, files) = (agent.gpu_id?, Root::open(root).ok()?);
    device_dirs(agent).find_map(|dir| {
        let nothing = GpuSample { gpu_id, time_ns: now_ns(), ..Default::default() };
        let vram_used_bytes = files.value(&format!("{dir}/mem_info_vram_used"));
        let may_sleep =
            files.value::<String>(&format!("{dir}/power/control")).is_some_and(|it| it == "auto");
        if may_sleep && usage::is_unused(root, gpu_id) {
            return Some(GpuSample { vram_used_bytes, ..nothing });
        }
        let monitors = files.list(&format!("{dir}/hwmon")).unwrap_or_default();
        let sensor = |names: [&str; 2], per_unit: f64| {
            let hwmon = format!("{dir}/hwmon/{}", monitors.first()?);
            let value =
                names.iter().find_map(|name| files.value::<i64>(&format!("{hwmon}/{name}")));
            Some(value? as f64 / per_unit)
        };
        let sample = GpuSample {
            busy_percent: files.value::<u8>(&format!("{dir}/gpu_busy_percent")).map(f64::from),
            vram_used_bytes,
            // MI300 has no average, and no sensor at the edge: its first is at the junction.
            power_watts: sensor(["power1_average", "power1_input"], 1e6),
            temperature_celsius: sensor(["temp1_input", "temp2_input"], 1e3),
            ..nothing
        };
        (sample != nothing).then_some(sample)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::scratch::tree;

    #[test]
    fn gauges_come_from_the_render_node_or_the_card_and_may_be_absent() {
        let root = tree(&[
            ("sys/class/drm/renderD128/device/gpu_busy_percent", "0\n"),
            ("sys/class/drm/renderD128/device/mem_info_vram_used", "4096\n"),
            ("sys/bus/pci/devices/0000:0a:00.0/hwmon/hwmon3/power1_input", "550500000\n"),
            ("sys/bus/pci/devices/0000:0a:00.0/hwmon/hwmon3/temp2_input", "71000\n"),
        ]);
        let read = |minor, pci: &str| {
            let (gpu_id, render_minor, pci) = (Some(9), Some(minor), Some(pci.into()));
            let s = sample(root.path(), &Agent { gpu_id, render_minor, pci, ..Agent::default() })?;
            Some((s.busy_percent, s.vram_used_bytes, s.power_watts, s.temperature_celsius))
        };
        assert_eq!(read(128, "0000:01:00.0"), Some((Some(0.0), Some(4096), None, None)));
        assert_eq!(read(131, "0000:0a:00.3"), Some((None, None, Some(550.5), Some(71.0))));
        assert_eq!(read(140, "0000:0b:00.0"), None);
    }

    #[test]
    fn a_gpu_that_may_sleep_is_asked_for_its_load_only_while_a_process_uses_it() {
        for (control, held, busy) in
            [("auto\n", "0", None), ("auto\n", "4096", Some(5.0)), ("on\n", "0", Some(5.0))]
        {
            let root = tree(&[
                ("sys/class/drm/renderD128/device/gpu_busy_percent", "5\n"),
                ("sys/class/drm/renderD128/device/mem_info_vram_used", "4096\n"),
                ("sys/class/drm/renderD128/device/power/control", control),
                ("sys/class/kfd/kfd/proc/7/vram_9", held),
            ]);
            let gpu = Agent { gpu_id: Some(9), render_minor: Some(128), ..Agent::default() };
            let sample = sample(root.path(), &gpu).unwrap();
            assert_eq!((sample.busy_percent, sample.vram_used_bytes), (busy, Some(4096)));
        }
    }
}
