// Fills the page, in the order in which it is read.

import { byId } from "./dom.js";
import { hasFlame, showStacks } from "./flame.js";
import { listen } from "./gestures.js";
import { followAddress } from "./place.js";
import { showFindings, showHeadline, showOmissions } from "./summary.js";
import { showGpus, showHostWork, showKernels, showLines, showMemory, showSteps } from "./tables.js";
import { startTimeline } from "./timeline.js";

showHeadline();
showFindings();
startTimeline();
listen();
if (hasFlame()) showStacks();
showLines();
showSteps();
showGpus();
showKernels();
showHostWork();
showMemory();
if (!hasFlame()) showStacks();
showOmissions();
byId("plain").remove();
byId("page").hidden = false;
followAddress();
