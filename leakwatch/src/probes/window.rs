//! Opens malloc windows, one at a time, on a thread of its own: whatever the engine is busy with,
//! a window closes when its allowance is spent.

use std::os::fd::AsRawFd;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use aya::maps::{Array, MapData};
use leakwatch_common::{SIZE_OCTAVES, Window};

use super::attach::{Handler, ProbeSet, WINDOW_PROBES, close_in};
use super::bpf::{CounterMap, Plain};
use super::calibration::Calibration;
use super::gpu::GpuProber;
use super::point::Point;
use super::refusal::Refusal;
use crate::clock;
use crate::observation::{Phase, Seconds, WindowOutcome, WindowPlan};
use crate::target::Process;

const POLL: Duration = Duration::from_millis(1);

pub struct WindowRequest {
    pub process: Arc<Process>,
    pub probes: ProbeSet,
    pub plan: WindowPlan,
}

enum Job {
    Calibrate,
    Open(WindowRequest),
}

enum Done {
    Calibrated(Result<Calibration, String>),
    Closed(Box<Result<WindowOutcome, Refusal>>),
}

pub struct Tracer {
    /// `None` if uprobes did not load.
    pub gpu_prober: Option<Arc<GpuProber>>,
    jobs: Option<mpsc::Sender<Job>>,
    done: mpsc::Receiver<Done>,
    thread: Option<JoinHandle<()>>,
    hurry: Arc<AtomicBool>,
    busy: bool,
    closes_at_once: bool,
    calibration: Option<Result<Calibration, String>>,
}

impl Tracer {
    pub(super) fn start(
        gpu_prober: Option<Arc<GpuProber>>,
        window: Array<MapData, Plain<Window>>,
        counters: CounterMap,
    ) -> std::io::Result<Self> {
        let ((jobs, queue), (report, done)) = (mpsc::channel(), mpsc::channel());
        let hurry = Arc::new(AtomicBool::new(false));
        let closes_at_once = gpu_prober
            .as_ref()
            .is_some_and(|gpu_prober| gpu_prober.method.closes_at_once());
        let calibration = gpu_prober
            .is_none()
            .then(|| Err("the malloc probes did not load".to_owned()));
        let spawn = |gpu_prober| {
            let worker = Worker {
                gpu_prober,
                window,
                counters,
                hurry: hurry.clone(),
                last_id: 0,
            };
            std::thread::Builder::new()
                .name("windows".into())
                .spawn(move || worker.serve(&queue, &report))
        };
        let thread = gpu_prober.clone().map(spawn).transpose()?;
        Ok(Self {
            gpu_prober,
            jobs: Some(jobs),
            done,
            thread,
            hurry,
            busy: false,
            closes_at_once,
            calibration,
        })
    }

    /// For an engine without BPF.
    pub(super) fn absent() -> Self {
        Self {
            gpu_prober: None,
            jobs: None,
            done: mpsc::channel().1,
            thread: None,
            hurry: Arc::default(),
            busy: false,
            closes_at_once: false,
            calibration: Some(Err("that takes BPF".into())),
        }
    }

    fn send(&mut self, job: Job) {
        self.hurry.store(false, Ordering::Relaxed);
        self.busy = self
            .jobs
            .as_ref()
            .is_some_and(|jobs| jobs.send(job).is_ok());
    }

    /// `None` until it has been measured, which the first call sets off.
    pub fn calibration(&mut self) -> Option<&Result<Calibration, String>> {
        if self.calibration.is_none() && !self.busy {
            self.send(Job::Calibrate);
        }
        self.calibration.as_ref()
    }

    /// How long a window's traps stay after it is told to close.
    pub fn tail(&self) -> Seconds {
        match &self.calibration {
            Some(Ok(calibration)) if !self.closes_at_once => {
                calibration.close * WINDOW_PROBES as f64
            }
            _ => 0.0,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    pub fn open(&mut self, request: WindowRequest) {
        self.send(Job::Open(request));
    }

    pub fn close_early(&self) {
        self.hurry.store(true, Ordering::Relaxed);
    }

    /// The window that has just closed, if one has.
    pub fn poll(&mut self) -> Option<Result<WindowOutcome, Refusal>> {
        let done = match self.done.try_recv() {
            Ok(done) => done,
            Err(mpsc::TryRecvError::Disconnected) if self.busy => {
                const DIED: &str = "the thread that opens windows has died";
                self.calibration = Some(Err(DIED.into()));
                Done::Closed(Box::new(Err(anyhow::anyhow!(DIED).into())))
            }
            Err(_) => return None,
        };
        self.busy = false;
        match done {
            Done::Calibrated(calibration) => self.calibration = Some(calibration),
            Done::Closed(outcome) => return Some(*outcome),
        }
        None
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.close_early();
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    gpu_prober: Arc<GpuProber>,
    window: Array<MapData, Plain<Window>>,
    counters: CounterMap,
    hurry: Arc<AtomicBool>,
    last_id: u32,
}

impl Worker {
    fn serve(mut self, queue: &mpsc::Receiver<Job>, report: &mpsc::Sender<Done>) {
        let mut calibration = None;
        for job in queue {
            let done = match (job, &calibration) {
                (Job::Open(request), Some(calibration)) => {
                    // Unwinding closes the window's links.
                    let traced = std::panic::catch_unwind(AssertUnwindSafe(|| {
                        self.trace(&request, calibration)
                    }));
                    Done::Closed(Box::new(traced.unwrap_or_else(|_| {
                        Err(anyhow::anyhow!("the window's thread panicked").into())
                    })))
                }
                _ => {
                    let measured = self
                        .calibrate()
                        .map_err(|error| super::bpf::summary(&error));
                    log::debug!("calibrated: {measured:?}");
                    calibration = measured.clone().ok();
                    Done::Calibrated(measured)
                }
            };
            let _ = self.publish(bytemuck::Zeroable::zeroed());
            let _ = report.send(done);
        }
    }

    fn publish(&mut self, window: Window) -> anyhow::Result<()> {
        Ok(self.window.set(0, Plain(window), 0)?)
    }

    fn calibrate(&mut self) -> anyhow::Result<Calibration> {
        let mut measure = || {
            Calibration::measure(|binary, points, pid, handler| {
                self.publish(Window {
                    pid,
                    id: u32::MAX,
                    recording: 1,
                    interval_bytes: [u32::MAX; SIZE_OCTAVES],
                })?;
                self.gpu_prober
                    .method
                    .attach(binary.file().as_raw_fd(), points, pid, handler)
            })
        };
        // Closing waits for the whole kernel, and one slow close would price out every window.
        let (first, second) = (measure()?, measure()?);
        Ok(Calibration {
            emulated_hit: first.emulated_hit.min(second.emulated_hit),
            stepped_hit: first.stepped_hit.min(second.stepped_hit),
            return_hit: first.return_hit.min(second.return_hit),
            close: first.close.min(second.close),
            safe_under_seccomp: first.safe_under_seccomp && second.safe_under_seccomp,
        })
    }

    fn trace(
        &mut self,
        request: &WindowRequest,
        calibration: &Calibration,
    ) -> Result<WindowOutcome, Refusal> {
        let WindowRequest {
            process,
            probes,
            plan,
        } = request;
        calibration.allows_return_probes(process)?;
        self.last_id += 1;
        let pid = process.pid();
        let window = Window {
            pid,
            id: self.last_id,
            recording: 1,
            interval_bytes: plan.interval_bytes,
        };
        let only_frees = Window {
            recording: 0,
            ..window
        };
        self.publish(window)?;
        let (before, opened) = (self.counters.total(), clock::now());
        let stall_before = calibration.stall(&before);
        let attach = |wanted: fn(&Point) -> bool, handler| {
            let points: Vec<_> = probes.points.iter().copied().filter(wanted).collect();
            let links =
                self.gpu_prober
                    .method
                    .attach(probes.file.as_raw_fd(), &points, pid, handler);
            // The pid could have passed to another process just before.
            if process.is_alive() {
                Ok(links?)
            } else {
                Err(Refusal::Ended)
            }
        };
        // Frees first, so that no recorded block can die unseen.
        let following = attach(Point::frees, Handler::MallocCall)?;
        let mut recording = attach(Point::allocates, Handler::MallocReturn)?;
        recording.extend(attach(|point| !point.frees(), Handler::MallocCall)?);

        let (recorded_until, recording_stall, closed) = std::thread::scope(|scope| {
            self.wait(&plan.record, calibration);
            let (recorded_until, recording_stall) =
                (clock::now(), self.stall(calibration) - stall_before);
            let _ = self.publish(only_frees);
            close_in(scope, recording);
            self.wait(&plan.follow, calibration);
            let closed = clock::now();
            close_in(scope, following);
            (recorded_until, recording_stall, closed)
        });
        let mut outcome = WindowOutcome {
            pid,
            opened,
            recorded_until,
            closed,
            recording_stall,
            stall: self.stall(calibration) - stall_before,
            allocations: self.counters.total().allocations,
        };
        outcome
            .allocations
            .iter_mut()
            .zip(before.allocations)
            .for_each(|(count, earlier)| *count -= earlier);
        if !self.gpu_prober.method.closes_at_once() {
            // Traps whose program is already gone are not counted: assume that they cost as much.
            let share = recording_stall / (recorded_until - opened);
            outcome.stall = outcome.stall.max(share.min(1.0) * (clock::now() - opened));
        }
        Ok(outcome)
    }

    /// Of all windows so far.
    fn stall(&self, calibration: &Calibration) -> Seconds {
        calibration.stall(&self.counters.total())
    }

    fn wait(&self, phase: &Phase, calibration: &Calibration) {
        let stall = || self.stall(calibration);
        let (deadline, allowance) = (clock::now() + phase.max_seconds, stall() + phase.allowance);
        while clock::now() < deadline && stall() < allowance && !self.hurry.load(Ordering::Relaxed)
        {
            std::thread::sleep(POLL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_window_thread_does_not_stay_busy() {
        let (_, done) = mpsc::channel();
        let (gpu_prober, jobs, thread, hurry, calibration) = Default::default();
        let mut tracer = Tracer {
            gpu_prober,
            jobs,
            done,
            thread,
            hurry,
            busy: true,
            closes_at_once: true,
            calibration,
        };
        assert!(tracer.poll().is_some_and(|window| window.is_err()) && !tracer.is_busy());
        assert!(tracer.calibration().is_some_and(Result::is_err));
    }
}
