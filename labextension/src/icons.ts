import { LabIcon } from "@jupyterlab/ui-components";
import jellyfish from "../style/jellyfish.svg";

export const jellyfishIcon = new LabIcon({ name: "rejelly-nb:jellyfish", svgstr: jellyfish });

/** The launcher draws notebook cards from an image, which can't follow the theme. */
export const jellyfishUrl = `data:image/svg+xml,${encodeURIComponent(jellyfish.replaceAll("#616161", "#8e6ff0"))}`;
