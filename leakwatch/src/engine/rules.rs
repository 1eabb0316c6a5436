//! Which jobs in scope the daemon follows.

use glob::Pattern;

use super::processes::Tracked;
use crate::observation::Uid;

/// Matches a process if every part that is given does.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// Of its executable or its `comm`.
    pub name: Option<Pattern>,
    pub user: Option<Uid>,
    pub cgroup: Option<Pattern>,
}

impl Rule {
    fn matches(&self, tracked: &Tracked) -> bool {
        self.name
            .as_ref()
            .is_none_or(|name| name.matches(&tracked.program) || name.matches(&tracked.stat.name))
            && self
                .user
                .is_none_or(|user| tracked.process.user() == Some(user))
            && self.cgroup.as_ref().is_none_or(|cgroup| {
                tracked
                    .process
                    .cgroups()
                    .iter()
                    .any(|(_, path)| cgroup.matches(path))
            })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub include: Vec<Rule>,
    pub exclude: Vec<Rule>,
}

impl Rules {
    /// `inherited` is whether its parent is followed, if that is part of the same job.
    pub(super) fn admit(&self, tracked: &Tracked, inherited: Option<bool>) -> bool {
        let any = |rules: &[Rule]| rules.iter().any(|rule| rule.matches(tracked));
        !any(&self.exclude) && (any(&self.include) || inherited.unwrap_or(self.include.is_empty()))
    }
}
