import { LabIcon } from "@jupyterlab/ui-components";
import jellyfish from "../style/jellyfish.svg";

export const jellyfishIcon = new LabIcon({ name: "rejelly-nb:jellyfish", svgstr: jellyfish });
