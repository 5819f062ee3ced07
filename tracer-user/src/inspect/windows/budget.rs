//! How much of the time a program's doorbells are probed, and how many of them give a stack.

use tracer_common::maps::Spent;

/// The share of a thread's time that may go to polling and sampling its launches together.
const SHARE: f64 = 0.008;
/// Polling costs a launch about this, in cache lines that it has to fetch again.
const POLLED_NS: f64 = 250.0;
/// What sampling gets however fast the launches are.
const LEAST_SHARE: f64 = 0.003;
/// How far spending may run ahead of the share before it is cut. At twice this it stops.
const RESERVE_NS: f64 = 3e6;
/// The debt at which a wait for a rare kernel stops too. To stop sooner would waste all that it spent.
const HUNTING_DEBT_NS: f64 = 15e6;
/// What placing and removing the probe costs the program, in a page fault and a dozen interrupts.
const WINDOW_NS: f64 = 200_000.0;
/// The costs until they have been measured.
const USUAL_TRAP_NS: f64 = 2500.0;
const USUAL_STACK_NS: f64 = 8000.0;
/// Rates are means over about this long, which is several steps of most programs.
const MEMORY_NS: f64 = 1e9;
/// From this share of the time on, the probe stays in place.
const NEARLY_ALWAYS: f64 = 0.8;
const LEAST_DUTY: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The share of the time for which the probe is in place.
    pub duty: f64,
    /// One doorbell in this many then gives a stack.
    pub one_in: u32,
}

impl Plan {
    pub const EVERYTHING: Self = Self { duty: 1.0, one_in: 1 };
}

/// What has happened since the last tick.
#[derive(Clone, Copy, Default)]
pub struct Tick {
    pub ns: f64,
    pub packets: f64,
    /// Whether the probe was in place, and whether it had just been placed.
    pub is_open: bool,
    pub is_new: bool,
    /// Since the start.
    pub spent: Spent,
    pub trap_ns: Option<f64>,
}

/// A ratio of sums, in which the past fades.
#[derive(Clone, Copy, Default)]
struct Mean(f64, f64);

impl Mean {
    fn add(&mut self, amount: f64, per: f64, kept: f64) {
        *self = Self(self.0 * kept + amount, self.1 * kept + per);
    }

    fn or(self, usual: f64) -> f64 {
        if self.1 >= 1.0 { self.0 / self.1 } else { usual }
    }
}

#[derive(Default)]
pub struct Budget {
    packets_per_ns: Mean,
    /// A graph has many packets to a doorbell.
    traps_per_packet: Mean,
    stack_ns: Mean,
    trap_ns: f64,
    spent: Spent,
    /// What the share has allowed, less what has been spent.
    balance_ns: f64,
    /// What has been spent, over all the time.
    total: Mean,
}

impl Budget {
    pub fn add(&mut self, Tick { ns, packets, is_open, is_new, spent, trap_ns }: Tick) {
        let before = std::mem::replace(&mut self.spent, spent);
        let more = |of: fn(&Spent) -> u64| of(&spent).saturating_sub(of(&before)) as f64;
        let (traps, stacks_ns) = (more(|it| it.traps), more(|it| it.stacks_ns));
        let kept = (-ns / MEMORY_NS).exp();
        self.packets_per_ns.add(packets, ns, kept);
        if is_open {
            self.traps_per_packet.add(traps, packets, kept);
            self.stack_ns.add(stacks_ns, more(|it| it.stacks), kept);
        }
        self.trap_ns = trap_ns.unwrap_or(USUAL_TRAP_NS);
        let cost_ns = traps * self.trap_ns + stacks_ns + if is_new { WINDOW_NS } else { 0.0 };
        self.balance_ns = (self.balance_ns + self.share() * ns - cost_ns).min(RESERVE_NS);
        self.total.add(cost_ns, ns, 1.0);
    }

    fn share(&self) -> f64 {
        (SHARE - POLLED_NS * self.packets_per_ns.or(0.0)).max(LEAST_SHARE)
    }

    /// Whether no window may be open, other than for a rare kernel.
    pub fn is_overdrawn(&self) -> bool {
        self.balance_ns < -2.0 * RESERVE_NS
    }

    pub fn allows_hunting(&self) -> bool {
        self.balance_ns >= -HUNTING_DEBT_NS
    }

    /// What sampling has cost, as a percentage of one thread's time.
    pub fn percent(&self) -> f64 {
        100.0 * self.total.or(0.0)
    }

    /// Traps get at most half, and stacks the rest.
    pub fn plan(&self) -> Plan {
        let allowed = self.share() * (1.0 + self.balance_ns / (2.0 * RESERVE_NS)).clamp(0.1, 1.0);
        let rate = self.packets_per_ns.or(0.0) * self.traps_per_packet.or(1.0);
        let (traps, stacks) = (rate * self.trap_ns, rate * self.stack_ns.or(USUAL_STACK_NS));
        if traps + stacks <= allowed {
            return Plan::EVERYTHING;
        }
        let duty = (allowed / 2.0 / traps).max(allowed / (traps + stacks)).max(LEAST_DUTY);
        let duty = if duty > NEARLY_ALWAYS { 1.0 } else { duty };
        let one_in = duty * stacks / (allowed - duty * traps).max(allowed / 8.0);
        Plan { duty, one_in: one_in.round().clamp(1.0, 1000.0) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    /// The percentage that 20 s cost, and the share of the launches that gave a stack.
    fn run(per_second: f64, stack_ns: f64, rng: &mut fastrand::Rng) -> (f64, f64) {
        let (mut budget, mut sums, ns) = (Budget::default(), [0.0; 2], 5e6);
        for _ in 0..4000 {
            let (Plan { duty, one_in }, packets) = (budget.plan(), per_second * ns / 1e9);
            let is_open = rng.f64() < duty && !budget.is_overdrawn();
            if is_open {
                sums = [sums[0] + packets, sums[1] + packets / f64::from(one_in)];
            }
            let [traps, stacks, stacks_ns] =
                [sums[0], sums[1], sums[1] * stack_ns].map(|it| it as u64);
            let spent = Spent { traps, stacks, stacks_ns };
            budget.add(Tick { ns, packets, is_open, is_new: false, spent, trap_ns: Some(2000.0) });
        }
        (budget.percent(), sums[1] / (20.0 * per_second))
    }

    #[test]
    fn property_sampling_stays_within_its_share_and_uses_it() {
        for seed in cases(50) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (per_second, stack_ns) = (10f64.powf(1.0 + 4.0 * rng.f64()), 2e3 + 5e4 * rng.f64());
            let (percent, sampled) = run(per_second, stack_ns, rng);
            let share = 100.0 * (SHARE - POLLED_NS * per_second / 1e9).max(LEAST_SHARE);
            assert!(percent <= share + 0.15, "seed {seed}: {percent}% of {share}%");
            assert!(sampled > 0.99 || percent > share / 2.0, "seed {seed}: {percent}% of {share}%");
        }
    }

    #[test]
    fn a_slow_program_has_every_stack() {
        assert!(run(300.0, 1e4, &mut fastrand::Rng::with_seed(1)).1 > 0.999);
    }
}
